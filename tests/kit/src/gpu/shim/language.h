// What CUDA C and HIP have in common.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define always_inline unused  // forced inlining only slows the compiler here

#define threadIdx (emulated::running->fiber->thread)
#define blockIdx (emulated::running->order.block)
#define blockDim (emulated::Index{emulated::running->order.threads, 1, 1})
#define gridDim (emulated::running->order.grid)

#define VECTORS(name, T) \
    struct alignas(8) name##2 { T x, y; }; \
    struct alignas(16) name##4 { T x, y, z, w; }; \
    static inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uint, unsigned)
VECTORS(int, int)
VECTORS(float, float)

template <class A, class B> static auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> static auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
static inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
static inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }

static inline unsigned char* dynamic_shared() { return emulated::running->shared; }

namespace emulated {

static inline void sync_warp() { meet(running->warps[threadIdx.x / 32].barrier); }
static inline void sync_block() { meet(running->barrier); }

static unsigned ballot(bool vote) {
    const Exchanged<bool> all = exchange(running->warps, vote);
    unsigned lanes = 0;
    for (int i = 0; i < 32; i++) lanes |= unsigned(all.values[i]) << i;
    return lanes & all.present;
}

static inline int byte_of(unsigned word, int i, bool is_signed) {
    return is_signed ? (signed char)(word >> 8 * i) : (unsigned char)(word >> 8 * i);
}
static int dot4(bool a_signed, unsigned a, bool b_signed, unsigned b, unsigned c) {
    for (int i = 0; i < 4; i++) c += byte_of(a, i, a_signed) * byte_of(b, i, b_signed);
    return c;
}

static inline unsigned long long join(unsigned low, unsigned high) { return (unsigned long long)high << 32 | low; }

static inline int round_to_int(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(__builtin_rintf(x));
}

template <class T, class Change> static T update(T* p, Change change) {
    T old = *p, next;
    do next = change(old);
    while (!__atomic_compare_exchange(p, &old, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}
#define ATOMIC(name, result) template <class T> static T name(T* p, T x, ...) { return emulated::update(p, [=](T old) -> T { return result; }); }

static inline unsigned long long clock_ns() {
    long time[2];
    clock_gettime(1, time);  // CLOCK_MONOTONIC
    return time[0] * 1000000000ull + time[1];
}

}  // namespace emulated
