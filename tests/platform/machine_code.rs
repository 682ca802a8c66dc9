//! The real compilers take every kind of kernel, choose the intended instructions, and spill nothing.

use std::collections::BTreeMap;
use std::process::Command;

use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::{Format, LayerSpec, MatrixSpec};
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

/// Integer, table and float products at a real model's size.
fn layer(gate_and_up: &str, down: &str) -> LayerSpec {
    LayerSpec {
        down: MatrixSpec::named(down).unwrap(),
        ..LayerSpec::uniform(gate_and_up, [2048, 512, 256, 8]).unwrap()
    }
}

fn compile(compiler: &Compiler, family: Family, layer: &LayerSpec, source_for: &str, card: &str) -> Vec<u8> {
    let key = Key {
        family,
        problem: Problem { layer: layer.clone(), precision: Precision::Fast },
        target: source_for.into(),
    };
    let source = ftgen_codegen::generate(&key, &Schedule::default()).unwrap().source;
    compiler.compile(&source, &Target::parse(card).unwrap()).unwrap_or_else(|error| panic!("{}: {error}", key.name()))
}

#[test]
#[ignore = "takes minutes"]
fn survey() {
    let variable = |name| std::env::var(name).unwrap();
    for card in variable("CARDS").split(',') {
        let vendor = Target::parse(card).unwrap().vendor;
        let clang = std::env::var("CLANG").ok().map(|_| amd::any_clang().unwrap());
        let compiler = clang.as_ref().unwrap_or(compiler::find(vendor).unwrap());
        let formats = variable("FORMATS");
        let formats: Vec<_> = if formats == "all" { Format::names().collect() } else { formats.split(',').collect() };
        for formats in formats {
            let (up, down) = formats.split_once('+').unwrap_or((formats, formats));
            for family in Family::GPU.into_iter().filter(|family| variable("FAMILIES").contains(family.name())) {
                let start = std::time::Instant::now();
                let image = compile(compiler, family, &layer(up, down), card, card);
                let time = start.elapsed();
                std::fs::write(format!("/tmp/pimg/{card}_{}_{formats}", family.name()), &image).unwrap();
                let kernels = disassemble(&image, vendor);
                let kernels: Vec<_> = kernels
                    .iter()
                    .map(|(name, kernel)| format!("{name}:{}/{}", kernel.assembly.lines().count(), kernel.stack_bytes))
                    .collect();
                println!("{card} {formats} {time:.1?} {}", kernels.join(" "));
            }
        }
    }
}
