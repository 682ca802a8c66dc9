// Twins of the AMDGPU builtins, so that the HIP prelude runs as it is written.

// A wave's two warps may diverge, so each meets alone, and what it could learn of the other is noise.
static int __builtin_amdgcn_ds_bpermute(int address, int x) {
    const int value = warp_exchange(x)[address / 4 % 32];
#ifdef __GFX9__
    if (address / 128 % 2 != threadIdx.x / 32 % 2) return ~value;
#endif
    return value;
}
#ifdef __GFX9__
static unsigned long long __builtin_amdgcn_ballot_w64(bool vote) {
    const unsigned mine = emulated::ballot(vote), noise = 0x5ac3a53c;
    return threadIdx.x / 32 % 2 ? emulated::join(noise, mine) : emulated::join(mine, noise);
}
#else
#define __builtin_amdgcn_ballot_w32 emulated::ballot
#endif
#define __builtin_amdgcn_wave_barrier emulated::sync_warp
#define __builtin_amdgcn_s_barrier emulated::sync_block
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define __builtin_amdgcn_s_sleep(ticks) emulated::nap()
#define __builtin_amdgcn_s_memrealtime() (emulated::clock_ns() / 10)
#define __builtin_amdgcn_s_sendmsg_rtnl(message) (emulated::clock_ns() / 10)
#define __builtin_nontemporal_load(p) (*(p))
#define amdgpu_flat_work_group_size(least, most) unused

#define __builtin_amdgcn_alignbit(high, low, shift) unsigned(emulated::join(low, high) >> (shift) % 32)
#define __builtin_amdgcn_udot4(a, b, c, clamp) emulated::dot4(false, a, false, b, c)
#define __builtin_amdgcn_sdot4(a, b, c, clamp) emulated::dot4(true, a, true, b, c)
#define __builtin_amdgcn_sudot4(a_signed, a, b_signed, b, c, clamp) emulated::dot4(a_signed, a, b_signed, b, c)
#define __builtin_amdgcn_fdot2(a, b, c, clamp) (float(a[0]) * float(b[0]) + float(a[1]) * float(b[1]) + c)
#define __builtin_amdgcn_fdot2_f32_bf16(a, b, c, clamp) (emulated::widen(a[0]) * emulated::widen(b[0]) + emulated::widen(a[1]) * emulated::widen(b[1]) + c)
namespace emulated {
static inline float widen(unsigned bf16) { return __builtin_bit_cast(float, bf16 << 16); }
}
using emulated::round_to_int;

// Selectors 0 to 7 name a byte, 8 to 11 the sign of an odd byte, 12 is zero, and the rest are 0xff.
static unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
    const unsigned long long bytes = emulated::join(low, high);
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        const unsigned selector = selectors >> 8 * i & 0xff;
        const unsigned byte = selector < 8 ? bytes >> 8 * selector : selector < 12 ? -(bytes >> (16 * (selector - 8) + 15) & 1) : -(selector > 12);
        result |= (byte & 0xff) << 8 * i;
    }
    return result;
}

ATOMIC(__hip_atomic_fetch_add, old + x)
ATOMIC(__hip_atomic_fetch_min, min(old, x))
ATOMIC(__hip_atomic_fetch_max, max(old, x))
ATOMIC(__hip_atomic_fetch_or, old | x)
ATOMIC(__hip_atomic_exchange, x)
#define __hip_atomic_compare_exchange_strong(p, old, x, success, failure, scope) __atomic_compare_exchange_n(p, old, x, false, success, failure)
#define __hip_atomic_load(p, order, scope) __atomic_load_n(p, order)
#define __hip_atomic_store(p, x, order, scope) __atomic_store_n(p, x, order)

// The 16 x 16 x 16 products of bf16, after the register layouts in AMD's ISA guides. A lane has the same terms of A's
// row lane % 16 and of B's column lane % 16, and sums of that column; `row_of` says of which rows.
namespace emulated {
template <int LANES, int SHARING, class Operand, class Sums, class RowOf>
static Sums matrix_product(Group<LANES>* groups, Operand a, Operand b, Sums sums, RowOf row_of) {
    constexpr int TERMS = 16 / SHARING;
    static_assert(sizeof(Operand) == 2 * TERMS && sizeof(Sums) == 1024 / LANES, "the instruction's registers");
    struct Operands { float a[TERMS], b[TERMS]; } mine;
    for (int k = 0; k < TERMS; k++) mine.a[k] = widen(a[k]), mine.b[k] = widen(b[k]);
    const Exchanged<Operands> all = exchange(groups, mine);
    const unsigned lane = threadIdx.x % LANES;
    if (all.present != ~0ull >> (64 - LANES)) __builtin_trap();
    if (SHARING == 1 && __builtin_memcmp(&mine, all.values + (lane ^ 16), sizeof(mine))) __builtin_trap();
    for (int i = 0; i < 256 / LANES; i++)
        for (int part = 0; part < 16 * SHARING; part += 16)
            for (int k = 0; k < TERMS; k++) sums[i] += all.values[part + row_of(lane / 16, i)].a[k] * all.values[part + lane % 16].b[k];
    return sums;
}
}  // namespace emulated

#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, ...) \
    emulated::matrix_product<64, 4>(emulated::running->waves, a, b, sums, [](int quarter, int i) { return 4 * quarter + i; })
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, sums) \
    emulated::matrix_product<32, 1>(emulated::running->warps, a, b, sums, [](int half, int i) { return 2 * i + half; })
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, sums) \
    emulated::matrix_product<32, 2>(emulated::running->warps, a, b, sums, [](int half, int i) { return 8 * half + i; })
