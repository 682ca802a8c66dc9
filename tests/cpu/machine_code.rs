//! The instructions that each tier is for are there, and the hot loops keep their vectors in registers.

use ftgen_codegen::{generate, llvm};

use super::*;

fn assembly(format: &str, tier: Tier) -> String {
    let layer = LayerSpec::uniform(format, [2048, 768, 128, 8]).unwrap();
    llvm::assembly(&generate(&key(&layer, Precision::Fast, tier), &Schedule::default()).unwrap().source, tier).unwrap()
}

#[test]
fn each_tier_uses_its_instructions() {
    let cases: &[(Tier, &str, &[&str], &[&str])] = &[
        (Tier::Portable, "iq4_xs", &["pmaddwd"], &["\n\tv", "pshufb"]),
        (Tier::Avx2, "nvfp4", &["vpmaddubsw", "vpshufb", "vfmadd", "prefetcht"], &["zmm", "vpdpbusd"]),
        (Tier::Avx2, "f16", &["vcvtph2ps"], &["zmm"]),
        (Tier::AvxVnni, "q8_0", &["{vex}\tvpdpbusd"], &["zmm", "vpmaddubsw"]),
        (Tier::Avx512, "iq2_xxs", &["vpmaddubsw", "vpgatherdd", "zmm"], &["vpdpbusd", "vpermb"]),
        (Tier::Avx512Vnni, "iq2_xxs", &["vpdpbusd", "vpermb", "vpmultishiftqb"], &["vpgatherdd", "tmm"]),
        (Tier::Avx512Vnni, "bf16", &["vdpbf16ps"], &["tmm"]),
        (Tier::Avx512Vnni, "fp8_block", &["vgf2p8affineqb", "vpermb"], &["vcvtph2ps", "vpermt2b", "vpermi2b"]),
        (Tier::Amx, "q4_k", &["ldtilecfg", "tdpbf16ps", "tdpbsud", "tilerelease", "vpdpbusd"], &[]),
        (Tier::PortableArm, "q4_0", &["fmla"], &["sdot"]),
        (Tier::Neon, "mxfp4", &["\tsdot", "tbl", "prfm"], &["usdot"]),
        (Tier::NeonI8mm, "q8_0", &["usdot", "usmmla"], &[]),
        (Tier::NeonI8mm, "bf16", &["bfdot"], &[]),
    ];
    assert!(Tier::ALL.iter().all(|tier| cases.iter().any(|case| case.0 == *tier)));
    cases.par_iter().for_each(|&(tier, format, present, absent)| {
        let text = assembly(format, tier);
        present.iter().for_each(|word| assert!(text.contains(word), "{format} on {tier} lacks {word}"));
        absent.iter().for_each(|word| assert!(!text.contains(word), "{format} on {tier} has {word}"));
    });
}

/// Whether it stores a vector at a fixed place on the stack. The kernels' own arrays there are indexed.
fn spills(instruction: &str) -> bool {
    let x86 = instruction.contains("mm") && ["(%rsp)", "(%rbp)"].iter().any(|base| instruction.ends_with(base));
    let arm =
        ["\tstr\tq", "\tstp\tq"].iter().any(|store| instruction.starts_with(store)) && instruction.contains("[sp");
    x86 || arm
}

#[test]
fn hot_loops_do_not_spill() {
    let tiers =
        [(Tier::Avx2, "vpmaddubsw"), (Tier::AvxVnni, "vpdpbusd"), (Tier::Avx512Vnni, "vpdpbusd"), (Tier::Neon, "sdot")];
    let cases: Vec<_> =
        tiers.into_iter().flat_map(|tier| ["q4_0", "q4_k", "nvfp4"].map(|format| (tier, format))).collect();
    cases.into_par_iter().for_each(|((tier, dot), format)| {
        let text = assembly(format, tier);
        // Labels and branches end a stretch of straight code.
        let lines: Vec<_> = text.lines().map(|line| line.split(" #").next().unwrap().trim_end()).collect();
        let stretches = lines.split(|line| line.ends_with(':') || line.starts_with("\tj") || line.starts_with("\tb."));
        let hot: Vec<_> = stretches.filter(|stretch| stretch.iter().any(|line| line.contains(dot))).collect();
        assert!(hot.len() > 8, "{format} on {tier} has {} stretches with {dot}", hot.len());
        let spilled: Vec<_> = hot.concat().into_iter().filter(|line| spills(line)).collect();
        // With 16 registers, a value or two that serve a whole block may wait on the stack.
        let allowed = if tier < Tier::Avx512 { 2 } else { 0 };
        assert!(spilled.len() <= allowed, "{format} on {tier} spills: {spilled:#?}");
    });
}
