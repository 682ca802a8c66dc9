//! `verify`, `emit`, `doctor`, and what all commands share.

use crate::{MODEL, Scratch};

#[test]
fn verify_checks_every_tier_and_names_what_it_skips() {
    let report = Scratch::new().json(&format!("verify {MODEL} --reproducible --backend cpu"));
    let (checks, tiers) = (report["checks"].as_array().unwrap(), ftgen_runtime::cpu::tier::Tier::available().len());
    assert_eq!((checks.len(), &report["passed"]), (2 * tiers, &true.into()));
    assert!(checks.iter().all(|check| check["same_bits"] == true && check["error"]["batch"].as_f64() > Some(0.0)));
    assert_eq!(report["skipped"].as_array().unwrap().len() + tiers, ftgen_runtime::cpu::tier::Tier::ALL.len());
}

#[test]
fn verify_fails_on_kernels_that_compute_something_else() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("build {MODEL} -o b --activation relu --gpu none --cpu portable"));
    let mut bundle = ftgen::Bundle::open(scratch.path("b")).unwrap();
    bundle.units.iter_mut().for_each(|unit| unit.key.problem.layer.activation = ftgen_formats::Activation::Silu);
    bundle.save(scratch.path("b")).unwrap();
    scratch.refuse(&format!("verify {MODEL} --bundle b"), "2 of 2 checks failed");
}

#[test]
fn emit_prints_every_kernel_that_it_lists() {
    let scratch = Scratch::new();
    for name in scratch.succeed(&format!("emit {MODEL}")).lines().filter(|name| name.contains("_fast_")) {
        assert!(scratch.succeed(&format!("emit {MODEL} {name}")).contains(name), "{name} does not name its key");
    }
    assert!(scratch.succeed(&format!("emit {MODEL} cpu --target avx2 --asm")).contains("vpmaddubsw"));
    assert!(scratch.succeed(&format!("emit {MODEL} ensure --target sm_86 --asm")).contains("EXIT"));
    scratch.refuse(&format!("emit {MODEL} softmax"), "name one of cpu");
}

/// `FTGEN_BLESS=1` rewrites them.
#[test]
fn the_committed_samples_are_current() {
    let scratch = Scratch::new();
    for (file, kernel) in [
        ("cpu_q4_k_avx512_vnni.ll", "--format q4_k cpu --target avx512_vnni"),
        ("decode_nvfp4_sm_90.cu", "--format nvfp4 decode --target sm_90"),
    ] {
        let path = format!("{}/generated/samples/{file}", env!("CARGO_MANIFEST_DIR"));
        let source = scratch.succeed(&format!("emit qwen3.6-35b-a3b {kernel}"));
        if std::env::var_os("FTGEN_BLESS").is_some() {
            std::fs::write(&path, &source).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == source, "{path} is stale; test with FTGEN_BLESS=1");
    }
}

#[test]
fn doctor_reports_what_is_missing_without_failing() {
    let scratch = Scratch::new();
    let output = scratch.command("doctor").env("FTGEN_LLVM", "absent").env("FTGEN_NVRTC", "absent").output();
    let text = crate::succeeded(output.unwrap());
    for expected in ["missing LLVM", "missing CUDA compiler", "has not run on AMD hardware"] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(!scratch.json("doctor")["tiers"].as_array().unwrap().is_empty());
}

#[test]
fn bad_usage_exits_with_2() {
    let scratch = Scratch::new();
    for line in ["run", "build", "verify config.json --backend tpu", "verify config.json --threads 0", "frobnicate"] {
        assert_eq!(scratch.command(line).output().unwrap().status.code(), Some(2), "{line}");
    }
    assert!(scratch.succeed("completions bash").contains("--reproducible"));
}
