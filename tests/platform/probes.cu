
struct Probe { u32* in; u32* out; };

// Thread i reads four words and writes what each primitive makes of them, in the order of prelude.rs.
KERNEL(128) void primitives(const Probe probe) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    const uint4 in = load_stream((const uint4*)probe.in + thread);
    const u32 a = in.x, b = in.y, c = in.z;
    const float x = as_float(in.w), y = float(i32(b)) * 0x1p-20f;
    u32* shared = (u32*)dynamic_shared();
    shared[threadIdx.x] = a;
    sync_block();
    const u32 results[] = {
        shuffle(a, b % WARP), shuffle_xor(a, 5), shuffle_up(a, 3), lanes_where(a & 1), warp_sum(a), warp_max(a),
        funnel_right(a, b, c), u32(dot4_us(a, b, c)), u32(dot4_uu(a, b, c)),
        byte_permute(a, b, c & 0x7777), byte_permute_signs(a, b, c),
        as_bits(half_to_float(a & 0xffffbfff)), as_bits(bf16_to_float(a)), pack_half(x, y), pack_bf16(x, y),
        as_bits(x * y + x), as_bits(fma_rn(x, y, x)), as_bits(x / y), as_bits(round_even(x)), u32(round_to_int(x)),
        load_stream((const uint2*)probe.in + 2 * thread).y, load_fresh((const uint4*)probe.in + thread).z,
        shared[blockDim.x - 1 - threadIdx.x],
    };
    for (u32 i = 0; i < sizeof(results) / 4; i++) probe.out[i * threads + thread] = results[i];
}

KERNEL(128) void atomics(const Probe probe) {
    const u32 x = probe.in[blockIdx.x * blockDim.x + threadIdx.x];
    atomic_add(probe.out, x);
    atomic_min(probe.out + 1, x);
    atomic_max(probe.out + 2, x);
    atomic_or(probe.out + 3, 1u << x % 7);
    atomic_add(probe.out + 4, atomic_cas(probe.out + 5, 0, 9) == 0);
}

KERNEL(32) void add_to(const Probe probe) {
    launch_dependents();
    wait_for_dependencies();
    probe.out[threadIdx.x] += load_fresh(probe.in + threadIdx.x);
}

// The first block waits for the last, which waits for the host; each for ten seconds at most.
KERNEL(32) void relay(const Probe probe) {
    const u32* awaited = blockIdx.x == 0 ? probe.out + 1 : probe.in;
    const u64 deadline = clock_ns() + 10000000000ull;
    while (!load_acquire_system(awaited) && clock_ns() < deadline) backoff();
    if (threadIdx.x == 0) store_release_system(probe.out + blockIdx.x, load_acquire_system(awaited) + 1);
}
