// CUDA's built-in functions, and twins of the prelude's inline PTX.
template <class T> static T __shfl_sync(unsigned, T x, unsigned lane) { return warp_exchange(x)[lane % 32]; }
template <class T> static T __shfl_xor_sync(unsigned, T x, unsigned mask) { return __shfl_sync(0, x, threadIdx.x ^ mask); }
template <class T> static T __shfl_up_sync(unsigned, T x, unsigned distance) {
    const unsigned lane = threadIdx.x % 32;
    return __shfl_sync(0, x, lane < distance ? lane : lane - distance);
}
static inline unsigned __ballot_sync(unsigned, bool vote) { return emulated::ballot(vote); }
static inline unsigned __reduce_add_sync(unsigned, unsigned x) {
    const unsigned* all = warp_exchange(x);
    x = all[0];
    for (int i = 1; i < 32; i++) x += all[i];
    return x;
}
static inline unsigned __reduce_max_sync(unsigned, unsigned x) {
    const unsigned* all = warp_exchange(x);
    for (int i = 0; i < 32; i++) x = all[i] > x ? all[i] : x;
    return x;
}
#define __syncwarp emulated::sync_warp
#define __syncthreads emulated::sync_block

#define __funnelshift_r(low, high, shift) unsigned(emulated::join(low, high) >> (shift) % 32)
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, float(x))
#define __fmaf_rn __builtin_fmaf
#define rintf __builtin_rintf
#define __float2int_rn emulated::round_to_int

ATOMIC(atomicAdd, old + x)
ATOMIC(atomicMin, min(old, x))
ATOMIC(atomicMax, max(old, x))
ATOMIC(atomicOr, old | x)
template <class T> static T atomicCAS(T* p, T old, T x) { return __sync_val_compare_and_swap(p, old, x); }
#define __threadfence __sync_synchronize

#define dot4_us(a, b, c) emulated::dot4(false, a, true, b, c)
#define dot4_uu(a, b, c) emulated::dot4(false, a, false, b, c)

static unsigned byte_permute_signs(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const signed char byte = emulated::join(low, high) >> 8 * (selector & 7);
        result |= unsigned((selector & 8 ? byte >> 7 : byte) & 0xff) << 8 * i;
    }
    return result;
}
static inline unsigned byte_permute(unsigned low, unsigned high, unsigned selector) {
    if (selector & 0x8888) __builtin_trap();  // vendors would disagree
    return byte_permute_signs(low, high, selector);
}

static inline float half_to_float(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
static inline unsigned float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
static inline unsigned pack_half(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }
#if __CUDA_ARCH__ >= 800
static inline unsigned float_to_bf16(float x) {
    const unsigned kept = __float_as_uint(x) >> 16, rest = __float_as_uint(x) & 0xffff;
    return x != x ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}
static inline unsigned pack_bf16(float low, float high) { return float_to_bf16(low) | float_to_bf16(high) << 16; }
#endif

static inline float e4m3_to_float(unsigned code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float size = exponent == 0 ? mantissa / 512.0f : (8 + mantissa) * float(1 << exponent) / 1024.0f;
    return (code & 0x7f) == 0x7f ? __builtin_nanf("") : code & 0x80 ? -size : size;
}
static inline unsigned float_to_e4m3(float x) {
    if (x != x) return 0x7f;
    unsigned code = 0;
    for (const float size = __builtin_fabsf(x); code < 0x7e; code++) {
        const float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
        if (size < middle || (size == middle && code % 2 == 0)) break;
    }
    return code | (__float_as_uint(x) >> 24 & 0x80);
}
static inline unsigned pack_e4m3(float low, float high) { return float_to_e4m3(low) | float_to_e4m3(high) << 8; }
static inline float dot4_e4m3(unsigned a, unsigned b, float c) {
    for (int at = 0; at < 32; at += 8) c += e4m3_to_float(a >> at) * e4m3_to_float(b >> at);
    return c;
}
static inline unsigned byte_distances(unsigned a, unsigned b) {
    unsigned result = 0;
    for (int at = 0; at < 32; at += 8) result |= unsigned(__builtin_abs(int(a >> at & 0xff) - int(b >> at & 0xff))) << at;
    return result;
}
static inline float rough_quotient(float a, float b) { return a / b; }

#define LOADS(T) \
    static inline T load_stream(const T* p) { return *p; } \
    static inline T load_fresh(const T* p) { __atomic_thread_fence(__ATOMIC_ACQUIRE); return *p; }
LOADS(unsigned)
LOADS(uint2)
LOADS(uint4)

static inline unsigned load_acquire_system(const unsigned* p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
static inline void store_release_system(unsigned* p, unsigned x) { __atomic_store_n(p, x, __ATOMIC_RELEASE); }

using emulated::clock_ns;
static inline void backoff() { emulated::nap(); }
static inline void launch_dependents() {}
static inline void wait_for_dependencies() {}
