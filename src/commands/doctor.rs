//! `ftgen doctor`

use anyhow::Result;
use ftgen_core::Size;
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::cpu::tier::{Arch, Tier};
use ftgen_runtime::cpu::topology::System;
use ftgen_runtime::gpu::compiler;
use ftgen_runtime::gpu::driver::{Device, Vendor};
use ftgen_runtime::profile::Profile;
use ftgen_runtime::{disk, memory};

use super::exec::find_plug_in;
use super::output::print_json;

const AMD: &str = "The HIP backend is compiled and emulated, but has not run on AMD hardware. On its first use of a \
                   card it checks its kernels against the reference, and refuses to serve if they disagree.";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// `detail` says what is there or, if nothing is, how to get it.
#[derive(serde::Serialize)]
struct Finding {
    name: String,
    available: bool,
    detail: String,
}

fn finding(name: &str, found: Result<String, impl ToString>) -> Finding {
    Finding { name: name.to_owned(), available: found.is_ok(), detail: found.unwrap_or_else(|cause| cause.to_string()) }
}

fn fact(name: &str, detail: String) -> Finding {
    Finding { name: name.to_owned(), available: true, detail }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let findings: Vec<_> = processor().into_iter().chain(gpus()).chain(compilers()).chain(files()).collect();
    if arguments.json {
        let (version, tiers) = (env!("CARGO_PKG_VERSION"), Tier::available());
        return print_json(
            &serde_json::json!({ "version": version, "tiers": tiers, "findings": findings, "amd": AMD }),
        );
    }
    for Finding { name, available, detail } in findings {
        println!("{:<8}{name:<18}{detail}", if available { "ok" } else { "missing" });
    }
    println!("\n{AMD}");
    Ok(())
}

fn processor() -> Vec<Finding> {
    let threads = Placement::default().resolve().map(|seating| {
        let counted = format!("{} by default", seating.threads());
        [counted].into_iter().chain(seating.notes).collect::<Vec<_>>().join("; ")
    });
    let tier = |tier: Tier| {
        let usable = tier.check().map(|()| if tier == Tier::best() { "the default" } else { "usable" }.to_owned());
        finding(&format!("tier {tier}"), usable)
    };
    let mut findings = vec![fact("processor", System::this().processor()), finding("threads", threads)];
    findings.extend(Tier::ALL.into_iter().filter(|tier| tier.arch() == Arch::HOST).map(tier));
    findings.extend(memory::available().map(|bytes| fact("memory", format!("{} available", Size(bytes)))));
    findings.push(finding("huge pages", memory::huge_page_note().map_or(Ok("granted on request".to_owned()), Err)));
    findings
}

fn gpus() -> Vec<Finding> {
    let describe = |index: usize| {
        let device = Device::open(index)?;
        let (info, free) = (device.info(), Size(device.free_bytes()? as u64));
        let (name, target, total) = (&info.name, &info.target.name, Size(info.memory_bytes as u64));
        ftgen::Result::<_>::Ok(format!("{name} ({target}), {free} of {total} free, driver {}", info.driver_version))
    };
    let cards = (0..).map(|index| (index, describe(index))).take_while(|(index, card)| *index == 0 || card.is_ok());
    cards.map(|(index, card)| finding(&format!("GPU {index}"), card)).collect()
}

fn compilers() -> Vec<Finding> {
    let llvm = ftgen_codegen::llvm::open().map(|llvm| format!("{} at {}", llvm.version, llvm.path.display()));
    let gpu = |vendor| {
        compiler::find_for_driver(vendor).map(|found| format!("{} at {}", found.version, found.path.display()))
    };
    vec![finding("LLVM", llvm), finding("CUDA compiler", gpu(Vendor::Cuda)), finding("HIP compiler", gpu(Vendor::Hip))]
}

fn files() -> [Finding; 3] {
    let path = Profile::path();
    let absent = format!("none at {}; `ftgen tune MODEL` and `ftgen bench bw` write it", path.display());
    let profile = if path.exists() { Ok(path.display().to_string()) } else { Err(absent) };
    let plug_in = finding("ggml plug-in", find_plug_in().map(|path| path.display().to_string()));
    [plug_in, fact("kernel cache", disk::cache_dir().display().to_string()), finding("profile", profile)]
}
