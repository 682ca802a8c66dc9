// Runs a GPU block on one CPU thread, with a fiber for each of its threads. A warp runs until it must wait for
// another, so warps drift as far apart as the barriers allow and a missing barrier shows. Memory order goes untested.
// No standard header is included: they would cost more to compile than most kernels.
#define EMULATED 1

extern "C" int sched_yield();
extern "C" int clock_gettime(int, void*);

// Saves the callee-saved registers on this stack, stores its pointer in *from, and resumes the stack `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** from, void* to);
#if defined(__x86_64__)
asm(".pushsection .text\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n.popsection");
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
#elif defined(__aarch64__)
#define EACH_PAIR(op) \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
    op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
    op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
asm(".pushsection .text\nswitch_stacks:\nsub sp, sp, 160\n" EACH_PAIR("stp") "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n"
    EACH_PAIR("ldp") "add sp, sp, 160\nret\n.popsection");
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
#endif

namespace emulated {

enum { MOST_THREADS = 1024, LANE_BYTES = 256, STACK_BYTES = 128 * 1024 + 192, SHARED_BYTES = 256 * 1024 };

struct Index { unsigned x, y, z; };

// One block's order, laid out like `Order` in kernel.rs.
struct Order {
    Index grid, block;
    unsigned threads, shared_bytes;
    const void* arguments;
    char* workspace;
    void (*stalled)(void*);  // the block spins, perhaps on one that has not started
    void* context;
};

// Threads that meet. Those that have returned are not waited for.
struct Barrier {
    unsigned live, arrived, round;
    void open_if_full() { if (arrived && arrived == live) arrived = 0, round++; }
};

// Rounds alternate between two tables, so that one meeting is enough for an exchange.
template <int LANES> struct Group {
    Barrier barrier;
    unsigned long long present[2];
    alignas(64) char table[2][LANES * LANE_BYTES];
};

struct Fiber {
    void* stack;
    Index thread;
    const Barrier* waits_at;
    unsigned waits_in_round;
    bool napping, done;
};

struct Block {
    alignas(1024) unsigned char shared[SHARED_BYTES];
    Order order;
    void (*kernel)(const void*);
    void* scheduler;
    Fiber* fiber;
    Barrier barrier;
    Fiber fibers[MOST_THREADS];
    Group<32> warps[MOST_THREADS / 32];
    Group<64> waves[MOST_THREADS / 64];
    alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
};

static thread_local Block* running;

__attribute__((noinline)) static void meet(Barrier& barrier) {
    Fiber& fiber = *running->fiber;
    fiber.waits_at = &barrier, fiber.waits_in_round = barrier.round;
    barrier.arrived++;
    barrier.open_if_full();
    switch_stacks(&fiber.stack, running->scheduler);
}

__attribute__((noinline)) static void nap() {
    running->fiber->napping = true;
    switch_stacks(&running->fiber->stack, running->scheduler);
}

template <class T> struct Exchanged {
    const T* values;
    unsigned long long present;
};

template <class T, int LANES> __attribute__((noinline)) Exchanged<T> exchange(Group<LANES>* groups, const T& mine) {
    static_assert(sizeof(T) <= LANE_BYTES, "too large to exchange");
    const unsigned thread = running->fiber->thread.x;
    Group<LANES>& group = groups[thread / LANES];
    const unsigned side = group.barrier.round % 2;
    if (!group.barrier.arrived) group.present[side] = 0;
    group.present[side] |= 1ull << thread % LANES;
    __builtin_memcpy(group.table[side] + thread % LANES * sizeof(T), &mine, sizeof(T));
    meet(group.barrier);
    return {(const T*)group.table[side], group.present[side]};
}

static void run_fiber() {
    Block& block = *running;
    block.kernel(block.order.arguments);
    Fiber& fiber = *block.fiber;
    fiber.done = true;
    Barrier* left[] = {&block.barrier, &block.warps[fiber.thread.x / 32].barrier, &block.waves[fiber.thread.x / 64].barrier};
    for (Barrier* barrier : left) barrier->live--, barrier->open_if_full();
    switch_stacks(&fiber.stack, block.scheduler);
}

static void prepare(Block& block, unsigned threads) {
    __builtin_memset(block.shared, 0xff, block.order.shared_bytes + 1024);
    block.barrier = {threads};
    for (unsigned i = 0; i < threads; i++) {
        if (i % 32 == 0) block.warps[i / 32].barrier = {};
        if (i % 64 == 0) block.waves[i / 64].barrier = {};
        block.warps[i / 32].barrier.live++, block.waves[i / 64].barrier.live++;
        void** frame = (void**)(block.stacks[i] + STACK_BYTES) - FRAME_WORDS;
        frame[RETURN_WORD] = (void*)run_fiber;
        block.fibers[i] = {frame, {i, 0, 0}};
    }
}

// Runs a warp for as long as any of its lanes can go on.
static bool run_warp(Block& block, unsigned warp) {
    for (bool any = false;; any = true) {
        bool ran = false;
        for (unsigned i = 32 * warp; i < 32 * warp + 32 && i < block.order.threads; i++) {
            Fiber& fiber = block.fibers[i];
            if (fiber.done || fiber.napping || (fiber.waits_at && fiber.waits_at->round == fiber.waits_in_round)) continue;
            fiber.waits_at = nullptr, block.fiber = &fiber, ran = true;
            switch_stacks(&block.scheduler, fiber.stack);
        }
        if (!ran) return any;
    }
}

// Returns what went wrong, or null.
static const char* run_block(const Order& order, void (*kernel)(const void*)) {
    Block& block = *(running = (Block*)order.workspace);
    block.order = order, block.kernel = kernel;
    prepare(block, order.threads);
    const unsigned warps = (order.threads + 31) / 32;
    for (unsigned naps = 0; block.barrier.live;) {
        bool ran = false, napped = false;
        for (unsigned i = 0; i < warps; i++) ran |= run_warp(block, order.block.x % 2 ? i : warps - 1 - i);
        if (!ran) return "its threads wait at different barriers";
        for (unsigned i = 0; i < order.threads; i++) napped |= block.fibers[i].napping, block.fibers[i].napping = false;
        if (napped && ++naps == 1024) order.stalled(order.context);
        if (napped && naps > 1024) sched_yield();
    }
    for (unsigned i = 0; i < 1024; i++)
        if (block.shared[order.shared_bytes + i] != 0xff) return "it wrote past its dynamic shared memory";
    return nullptr;
}

template <class Arguments> Arguments parameter_of(void (*)(Arguments));

}  // namespace emulated

// What the emulator appends for each kernel.
#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(name) \
    typedef decltype(emulated::parameter_of(name)) name##_Parameter; \
    EXPORTED const unsigned long emulated_bytes_##name = sizeof(name##_Parameter); \
    EXPORTED const char* emulated_run_##name(const emulated::Order* order) { \
        return emulated::run_block(*order, [](const void* bytes) { name(*(const name##_Parameter*)bytes); }); \
    }
EXPORTED const unsigned long emulated_workspace_bytes = sizeof(emulated::Block);

// Every lane's value, valid until the caller's next exchange.
template <class T> static const T* warp_exchange(const T& mine) { return emulated::exchange(emulated::running->warps, mine).values; }
template <class T> static const T* wave64_exchange(const T& mine) { return emulated::exchange(emulated::running->waves, mine).values; }
