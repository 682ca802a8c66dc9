//! The real compilers turn the source into each card's matrix instructions.

use ftgen_codegen::{Family, Key, Problem, assembly, generate};
use ftgen_formats::LayerSpec;
use ftgen_runtime::Precision;

fn machine_code(target: &str, format: &str, precision: Precision, schedule: &str) -> String {
    let problem = Problem { layer: LayerSpec::uniform(format, [2048, 512, 256, 8]).unwrap(), precision };
    let key = Key { family: Family::GpuPrefill, problem, target: target.into() };
    let source = generate(&key, &schedule.parse().unwrap()).unwrap().source;
    assembly(&key, &source).unwrap_or_else(|error| panic!("{error}"))
}

/// The threads that copy have 32 registers in the low kernels, and may spill. Those that multiply may not.
fn assert_products_are_unhindered(code: &str) {
    let kernels: Vec<_> = code.split("\n.text.").filter(|kernel| kernel.starts_with("gemm_")).collect();
    assert_eq!(kernels.len(), 4);
    for kernel in kernels {
        let (name, products) =
            (kernel.lines().next().unwrap(), kernel.find("MMA.").unwrap()..kernel.rfind("MMA.").unwrap());
        // Short of registers, the compiler waits for each product before it starts the next.
        assert!(kernel.contains("WARPGROUP.DEPBAR.LE gsb0, 0x1"), "{name}");
        assert!(!if name.contains("_low") { &kernel[products] } else { kernel }.contains("STL"), "{name}");
    }
}

#[test]
fn hopper_keeps_warpgroup_products_in_flight_without_spilling() {
    let code = machine_code("sm_90", "q4_k", Precision::Fast, "");
    assert!(code.contains("HGMMA.64x160x16.F32.BF16") && code.contains("LDGSTS") && code.contains("USETMAXREG"));
    assert_products_are_unhindered(&code);
}

#[test]
fn other_nvidia_cards_use_warp_products() {
    for (target, product) in
        [("sm_75", "HMMA.1688.F32"), ("sm_86", "HMMA.16816.F32.BF16"), ("sm_120", "HMMA.16816.F32.BF16")]
    {
        assert!(machine_code(target, "bf16", Precision::Fast, "height=16").contains(product), "{target}");
    }
}

#[test]
fn fp8_products_use_the_fp8_instructions() {
    let hopper = machine_code("sm_90", "mxfp4", Precision::Fp8, "");
    assert!(hopper.contains("QGMMA.64x160x32.F32.E4M3.E4M3"));
    assert_products_are_unhindered(&hopper);
    for (target, format) in [("sm_89", "int4_asym"), ("sm_120", "fp8_block")] {
        let code = machine_code(target, format, Precision::Fp8, "height=16");
        assert!(code.contains("QMMA.16832.F32.E4M3.E4M3"), "{target}");
    }
}
