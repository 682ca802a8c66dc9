//! Asks the processor and the OS for features, by LLVM's names.

/// The standard library also checks that the OS saves the vector registers.
#[cfg(target_arch = "x86_64")]
pub fn has(feature: &str) -> bool {
    macro_rules! detect {
        ($($name:tt)*) => { $((feature == $name && std::arch::is_x86_feature_detected!($name)))||* };
    }
    // `cpuid` traps to the hypervisor, so ask once. Leaf 7 exists wherever AVX2 does.
    static LEAF_7: std::sync::LazyLock<u32> =
        std::sync::LazyLock::new(|| if has("avx2") { std::arch::x86_64::__cpuid_count(7, 0).edx } else { 0 });
    match feature {
        "amx-bf16" => *LEAF_7 >> 22 & 1 == 1,
        "amx-tile" => *LEAF_7 >> 24 & 1 == 1,
        "amx-int8" => *LEAF_7 >> 25 & 1 == 1,
        "bmi" => has("bmi1"),
        _ => detect!("avx2" "fma" "f16c" "bmi1" "bmi2" "lzcnt" "movbe" "avxvnni" "gfni" "avx512f" "avx512bw" "avx512cd"
            "avx512dq" "avx512vl" "avx512vnni" "avx512vbmi" "avx512bf16"),
    }
}

#[cfg(target_arch = "aarch64")]
pub fn has(feature: &str) -> bool {
    use std::arch::is_aarch64_feature_detected as detected;
    match feature {
        "neon" => true,
        "dotprod" => detected!("dotprod"),
        "i8mm" => detected!("i8mm"),
        "bf16" => detected!("bf16"),
        _ => false,
    }
}
