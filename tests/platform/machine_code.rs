//! The real compilers take every kind of kernel, choose the intended instructions, and keep their values in registers.

use std::collections::BTreeMap;
use std::process::Command;

use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::{LayerSpec, MatrixSpec};
use ftgen_runtime::Precision;
use ftgen_runtime::gpu::compiler::{self, Compiler, amd};
use ftgen_runtime::gpu::driver::{Target, Vendor};

#[derive(Default)]
struct Kernel {
    assembly: String,
    /// Of a thread's stack: spilled registers and arrays that are indexed at run time.
    stack_bytes: usize,
}

fn tool(program: &str, flags: &str, image: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, image).unwrap();
    let output = Command::new(program).args(flags.split(' ')).arg(file.path()).output();
    let output = output.unwrap_or_else(|error| panic!("{program}, which scripts/test installs: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The word that follows `label`.
fn after<'a>(text: &'a str, label: &str) -> &'a str {
    text.split_once(label).unwrap().1.trim_start().split([' ', '\n', ':', '>']).next().unwrap()
}

fn disassemble(image: &[u8], vendor: Vendor) -> BTreeMap<String, Kernel> {
    let (assembly, heading, usage, entry, name, stack) = match vendor {
        Vendor::Cuda => {
            let [assembly, usage] = ["-sass", "-res-usage"].map(|flag| tool("cuobjdump", flag, image));
            (assembly, "Function : ", usage, " Function ", "", "STACK:")
        }
        Vendor::Hip => {
            let assembly = tool("llvm-objdump-22", "-d --no-leading-addr", image);
            let usage = tool("llvm-readelf-22", "--notes", image);
            (assembly, "\n<", usage, ".max_flat_workgroup_size:", ".name:", ".private_segment_fixed_size:")
        }
    };
    let kernel = |entry: &str| {
        let name = after(entry, name);
        let assembly = assembly.split(heading).find(|text| after(text, "") == name).unwrap().to_owned();
        (name.to_owned(), Kernel { assembly, stack_bytes: after(entry, stack).parse().unwrap() })
    };
    usage.split(entry).skip(1).map(kernel).collect()
}

/// Instructions that a kernel must hold, where `a|b` is either.
fn intended(card: &str, family: Family, kernel: &str) -> Vec<&'static str> {
    let target = Target::parse(card).unwrap();
    let (dot, matrix, exchange, release, clock) = match (target.sm, target.gfx) {
        (75, _) => ("IDP.4A", "HMMA.1688", "SHFL", "MEMBAR.ALL.SYS|MEMBAR.SC.SYS", "SR_GLOBALTIMER"),
        (90, _) => ("IMMA.16832", "HGMMA", "SHFL", "MEMBAR.ALL.SYS|MEMBAR.SC.SYS", "SR_GLOBALTIMER"),
        (_, 0) => ("IMMA.16832", "HMMA.16816.F32.BF16", "SHFL", "MEMBAR.ALL.SYS|MEMBAR.SC.SYS", "SR_GLOBALTIMER"),
        (_, 9) => {
            ("v_dot4c_i32_i8|v_dot4_i32_i8", "v_mfma_f32_16x16x16", "ds_bpermute", "buffer_wbl2", "s_memrealtime")
        }
        (_, 10) => ("v_dot4c_i32_i8|v_dot4_i32_i8", "v_", "ds_bpermute", "s_waitcnt_vscnt", "s_memrealtime"),
        (_, 11) => ("v_dot4_i32_iu8", "v_wmma_f32_16x16x16_bf16", "ds_bpermute", "s_waitcnt_vscnt", "GET_REALTIME"),
        _ => ("v_dot4_i32_iu8", "v_wmma_f32_16x16x16_bf16", "ds_bpermute", "SCOPE_SYS", "GET_REALTIME"),
    };
    match kernel {
        "gate_up" | "gate_up_single" => vec![dot],
        "down" | "down_single" => vec![dot, "PRMT|v_perm_b32"],
        "dedup" | "ensure" => vec!["ATOMS|ds_add|ds_cmpst"],
        "sort" => vec![exchange],
        "publish" => vec![release],
        "fetch" => vec!["LDG.E.128|LDG.E.NA.128|load_dwordx4|load_b128"],
        _ if kernel.starts_with("gemm_") => vec![matrix],
        "combine" if family == Family::GpuStep => vec![clock],
        _ => vec![],
    }
}

/// Compiles a layer's units for a card, from the source for `target`.
fn kernels(compiler: &Compiler, layer: &LayerSpec, target: &str, card: &str) -> Vec<(Family, String, Kernel)> {
    let (problem, card) = (Problem { layer: layer.clone(), precision: Precision::Fast }, Target::parse(card).unwrap());
    let unit = |family| {
        let key = Key { family, problem: problem.clone(), target: target.into() };
        let source = ftgen_codegen::generate(&key, &Schedule::default()).unwrap().source;
        let image = compiler.compile(&source, &card).unwrap_or_else(|error| panic!("{}: {error}", key.name()));
        disassemble(&image, card.vendor).into_iter().map(move |(name, kernel)| (family, name, kernel))
    };
    Family::GPU.into_iter().flat_map(unit).collect()
}

/// At a real model's size.
fn layer(gate_and_up: &str, down: &str) -> LayerSpec {
    let uniform = LayerSpec::uniform(gate_and_up, [2048, 512, 256, 8]).unwrap();
    LayerSpec { down: MatrixSpec::named(down).unwrap(), ..uniform }
}

/// Integer codes, then a table.
fn check(compiler: &Compiler, target: &str, card: &str) {
    let (kernels, mut faults) = (kernels(compiler, &layer("q4_k", "nvfp4"), target, card), Vec::new());
    for (family, name, Kernel { assembly, stack_bytes }) in &kernels {
        let lacking =
            intended(card, *family, name).into_iter().filter(|any| !any.split('|').any(|one| assembly.contains(one)));
        faults.extend(lacking.map(|instruction| format!("{name} lacks {instruction}")));
        // NVIDIA's kernels have register budgets that buy occupancy; only one token's products may never spill.
        let budgeted = card.starts_with("sm_") && !name.ends_with("_single");
        faults.extend(
            (*stack_bytes > if budgeted { 128 } else { 0 }).then(|| format!("{name} spills {stack_bytes} bytes")),
        );
    }
    assert!(faults.is_empty(), "{card}: {faults:#?}");
    for kind in ["dedup", "ensure", "fetch", "publish", "combine", "gate_up", "down_single", "sort", "gemm_down"] {
        assert!(kernels.iter().any(|(_, name, _)| name == kind), "{card} has no {kind}");
    }
}

macro_rules! architectures {
    ($($card:ident: $compiler:expr, $target:expr;)*) => {$(
        #[test]
        fn $card() {
            check(&$compiler.expect("a compiler, which scripts/test installs"), $target, stringify!($card));
        }
    )*};
}

// Two cards take the generic source, as they would from a bundle that was built for others.
architectures! {
    sm_75: compiler::find(Vendor::Cuda), "sm_75";
    sm_86: compiler::find(Vendor::Cuda), "sm_86";
    sm_89: compiler::find(Vendor::Cuda), "cuda";
    sm_90: compiler::find(Vendor::Cuda), "sm_90";
    sm_120: compiler::find(Vendor::Cuda), "sm_120";
    gfx942: amd::hiprtc(), "gfx942";
    gfx1100: amd::hiprtc(), "hip";
    gfx1201: amd::any_clang(), "gfx1201";
}

/// Float products, wide codes and codebooks need the most registers.
#[test]
#[ignore = "takes minutes"]
fn other_formats_fit_the_registers_of_every_amd_generation() {
    let (compiler, mut spills) = (amd::hiprtc().unwrap(), Vec::new());
    for card in ["gfx90a", "gfx1030", "gfx1151", "gfx1201"] {
        for (gate_and_up, down) in [("bf16", "fp8_block"), ("iq2_xxs", "q6_k")] {
            for (_, name, Kernel { stack_bytes, .. }) in kernels(&compiler, &layer(gate_and_up, down), card, card) {
                spills.extend((stack_bytes > 0).then(|| format!("{card} {gate_and_up}+{down} {name}: {stack_bytes}")));
            }
        }
    }
    assert!(spills.is_empty(), "{spills:#?}");
}
