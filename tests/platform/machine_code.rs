//! The real compilers take every kind of kernel, choose the intended instructions, and keep their values in registers.

use std::collections::BTreeMap;
use std::process::Command;

use ftgen_codegen::{Family, Key, Problem};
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

/// A layer of a real model's size, compiled for a card.
#[derive(Clone, Copy)]
struct Build {
    card: &'static str,
    /// Whose source it takes: the card's, or the generic one.
    target: &'static str,
    /// Of gate and up, and of down.
    formats: [&'static str; 2],
    schedule: &'static str,
}

/// The same code in fewer copies, which compiles in half the time.
const SHORT: &str = "height=32,group_columns=2";
/// NVIDIA's kernels have register budgets that buy occupancy with a few spills.
const BUDGETED_STACK: usize = 128;

impl Build {
    /// Integer codes, then a table.
    fn new(card: &'static str) -> Self {
        Self { card, target: card, formats: ["q4_k", "nvfp4"], schedule: "" }
    }

    fn kernels(self, compiler: &Compiler) -> Vec<(Family, String, Kernel)> {
        let uniform = LayerSpec::uniform(self.formats[0], [2048, 512, 256, 8]).unwrap();
        let layer = LayerSpec { down: MatrixSpec::named(self.formats[1]).unwrap(), ..uniform };
        let (problem, card) = (Problem { layer, precision: Precision::Fast }, Target::parse(self.card).unwrap());
        let unit = |family| {
            let key = Key { family, problem: problem.clone(), target: self.target.into() };
            let source = ftgen_codegen::generate(&key, &self.schedule.parse().unwrap()).unwrap().source;
            let image = compiler.compile(&source, &card).unwrap_or_else(|error| panic!("{}: {error}", key.name()));
            disassemble(&image, card.vendor).into_iter().map(move |(name, kernel)| (family, name, kernel))
        };
        Family::GPU.into_iter().flat_map(unit).collect()
    }

    fn check(self, compiler: &Compiler) {
        let (card, kernels, mut faults) = (self.card, self.kernels(compiler), Vec::new());
        for (family, name, Kernel { assembly, stack_bytes }) in &kernels {
            let lacks = |any: &&str| !any.split('|').any(|one| assembly.contains(one));
            let lacking = intended(card, *family, name).into_iter().filter(lacks);
            faults.extend(lacking.map(|instruction| format!("{name} lacks {instruction}")));
            let allowed = if card.starts_with("sm_") && !name.ends_with("_single") { BUDGETED_STACK } else { 0 };
            faults.extend((*stack_bytes > allowed).then(|| format!("{name} spills {stack_bytes} bytes")));
        }
        assert!(faults.is_empty(), "{card}: {faults:#?}");
        for kind in ["dedup", "ensure", "fetch", "publish", "combine", "gate_up", "down_single", "sort", "gemm_down"] {
            assert!(kernels.iter().any(|(_, name, _)| name == kind), "{card} has no {kind}");
        }
    }
}

fn nvrtc() -> &'static Compiler {
    compiler::find(Vendor::Cuda).unwrap()
}

#[test]
fn sm_90() {
    Build::new("sm_90").check(nvrtc());
}

#[test]
fn sm_75_86_and_120() {
    for card in ["sm_75", "sm_86", "sm_120"] {
        Build { schedule: SHORT, ..Build::new(card) }.check(nvrtc());
    }
}

#[test]
fn sm_89_from_the_generic_source() {
    Build { target: "cuda", schedule: SHORT, ..Build::new("sm_89") }.check(nvrtc());
}

#[test]
fn gfx942_by_hiprtc() {
    Build::new("gfx942").check(&amd::hiprtc().unwrap());
}

#[test]
fn gfx1100_by_hiprtc_from_the_generic_source() {
    Build { target: "hip", ..Build::new("gfx1100") }.check(&amd::hiprtc().unwrap());
}

#[test]
fn gfx1201_by_clang() {
    Build { schedule: SHORT, ..Build::new("gfx1201") }.check(&crate::compilers::clang());
}

/// Float products, wide codes and codebooks need the most registers. The limits hold what `docs/amd.md` admits to.
#[test]
fn every_amd_generation_takes_the_largest_formats_by_hiprtc() {
    let (compiler, mut spills) = (amd::hiprtc().unwrap(), Vec::new());
    for (card, allowed) in [("gfx90a", 0), ("gfx1030", 128), ("gfx1151", 0), ("gfx1201", 0)] {
        for formats in [["bf16", "fp8_block"], ["iq2_xxs", "q6_k"]] {
            for (_, name, Kernel { stack_bytes, .. }) in (Build { formats, ..Build::new(card) }).kernels(&compiler) {
                spills.extend((stack_bytes > allowed).then(|| format!("{card} {formats:?} {name}: {stack_bytes}")));
            }
        }
    }
    assert!(spills.is_empty(), "{spills:#?}");
}
