//! `ftgen build`

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use ftgen::kernels::{distinct_layers, tuned_schedules};
use ftgen::{Backend, Bundle, Model, Targets};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::compiler;
use ftgen_runtime::gpu::driver::{Device, Target};
use ftgen_runtime::profile::Hardware;
use ftgen_runtime::reference::Accuracy;
use ftgen_runtime::setup::Setup;
use ftgen_runtime::store::Records;

use super::arguments::{ModelArguments, RunArguments};
use super::bench::one_token::{time_cpu, time_gpu};
use super::bench::table::{Table, figure};
use super::check::{Probe, Variant};
use super::output::{count_progress, print_json};
use super::precompile;

/// The experts that the check uses; its reference is slow.
const CHECKED_EXPERTS: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// The bundle's folder [default: generated/MODEL]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// CPU tiers, `all` or `none` [default: those of this processor]
    #[arg(long, value_delimiter = ',', value_name = "TIER,..")]
    cpu: Option<Vec<String>>,
    /// GPUs such as sm_86, 8.9, "RTX 4090" or gfx1100; `cuda` or `hip` for source alone; or `none` [default: this machine's, and source for any other]
    #[arg(long, value_delimiter = ',', value_name = "ARCH,..")]
    gpu: Option<Vec<String>>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    execution: RunArguments,
}

#[derive(serde::Serialize)]
struct Check {
    format: String,
    hidden: usize,
    intermediate: usize,
    #[serde(flatten)]
    variant: Variant,
    error: Accuracy,
    /// One token, for the best tier and for the GPU.
    step_us: Option<f64>,
    gbps: Option<f64>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let model = Model { checkpoint: arguments.model.open()? };
    let options = arguments.execution.options();
    let folder = arguments.output.clone().unwrap_or_else(|| default_folder(&arguments.model));
    ensure!(!folder.is_file(), "{} is a file; a bundle is a folder", folder.display());
    let mut targets = Targets::default();
    targets.cpu = arguments.cpu.or(options.isa.clone().map(|tier| vec![tier]));
    (targets.gpu, targets.precision) = (arguments.gpu, arguments.execution.precision);

    let start = Instant::now();
    let device = if targets.has_gpu() { Device::open(options.device).ok() } else { None };
    let layers = distinct_layers(&model);
    let (keys, schedule) = (targets.keys(&layers, device.as_ref())?, tuned_schedules(&options, device.as_ref())?);
    require_a_compiler(targets.gpu.as_deref().filter(|_| targets.has_gpu()).unwrap_or_default())?;
    let built = precompile::bundle_by(&keys, schedule, ftgen_codegen::build_unit_or_source)?;
    let seconds = start.elapsed().as_secs_f64();

    // What is checked has been through the files, but only a bundle that passes reaches the user's folder.
    let staging = tempfile::tempdir()?;
    built.save(&staging)?;
    let bundle = Bundle::open(&staging)?;
    drop(staging);
    let device = device.filter(|device| {
        let usable = Setup::check_kernels(device, &[bundle.units[0].key.problem.clone()], Some(&bundle));
        usable.inspect_err(|error| tracing::warn!("the GPU kernels are not checked: {error}")).is_ok()
    });
    let mut tiers = Tier::available();
    tiers.retain(|tier| bundle.units.iter().any(|unit| unit.key.target == tier.name()));
    let variants = Variant::all(&tiers, device.is_some(), targets.precision);
    let (mut checks, progress) = (Vec::new(), count_progress("checking kinds of layer", layers.len()));
    for layer in layers.iter().filter(|_| !variants.is_empty()) {
        let count = model.checkpoint.layers().iter().filter(|other| other.spec == *layer).count();
        let setup = |variant: Variant| variant.setup(layer, &options, device.as_ref());
        checks.extend(check_layer(layer, count, &variants, setup, &bundle)?);
        progress.inc(1);
    }
    drop(progress);
    let removed = bundle.replace(&folder)?;

    let hardware = Hardware::new(&options, device.as_ref().map(|device| device.info().name.as_str()))?;
    if arguments.json {
        let kernels: Vec<_> = bundle.units.iter().map(|unit| unit.key.name()).collect();
        let bundle = folder.to_string_lossy();
        return print_json(&serde_json::json!({
            "bundle": bundle, "kernels": kernels, "seconds": seconds, "hardware": hardware, "checks": checks,
            "removed": removed,
        }));
    }
    let compiled = bundle.units.iter().filter(|unit| unit.binary.is_some()).count();
    let sources = bundle.units.len();
    println!("{}: {sources} kernel sources, {compiled} of them compiled, in {seconds:.1} s", folder.display());
    if !removed.is_empty() {
        println!("Removed from the bundle that was there: {}", removed.join(", "));
    }
    print_checks(&hardware, &checks);
    Ok(())
}

/// Where cards are named, sources alone are not what was asked for.
fn require_a_compiler(names: &[String]) -> Result<()> {
    let mut cards = names.iter().map(|name| Target::from_user(name)).collect::<Result<Vec<_>, _>>()?;
    cards.retain(|card| card.name != card.vendor.generic());
    let can_compile = cards.iter().any(|card| compiler::find(card.vendor).is_ok());
    match cards.first().filter(|_| !can_compile).map(|card| (card, compiler::find(card.vendor))) {
        Some((Target { name, vendor, .. }, Err(cause))) => {
            bail!("cannot compile for {name}: {cause}. `--gpu {}` writes the sources alone", vendor.generic())
        }
        _ => Ok(()),
    }
}

/// Only letters and digits of the model's name reach the path.
fn default_folder(arguments: &ModelArguments) -> PathBuf {
    let path = Path::new(&arguments.model);
    let path = path.canonicalize().unwrap_or(path.to_owned());
    let named = if path.ends_with("config.json") { path.parent().unwrap_or(&path) } else { &path };
    let mut name = named.file_name().unwrap_or_default().to_string_lossy().into_owned();
    name.extend(arguments.overrides.format.iter().map(|format| format!("-{format}")));
    let name = name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "-");
    Path::new("generated").join(match name.trim_start_matches(['.', '-']) {
        "" | "samples" => "model",
        name => name,
    })
}

/// `count` is how many such layers the model has.
fn check_layer(
    layer: &LayerSpec,
    count: usize,
    variants: &[Variant],
    setup: impl Fn(Variant) -> Setup,
    bundle: &Bundle,
) -> Result<Vec<Check>> {
    let records = Arc::new(Records::random(layer, 0, layer.experts.min(CHECKED_EXPERTS))?);
    let probe = Probe::new(records.clone(), 0)?;
    let check = |&variant: &Variant| {
        let (format, error) = (layer.format_name(), probe.run(setup(variant), bundle)?.accuracy);
        let (label, bound) = (variant.label(), variant.precision.tolerance());
        ensure!(error.meets(variant.precision), "{format} on {label} is wrong: {error:?}, above the bound {bound}");
        let step_us = match variant.backend {
            _ if variant.precision != variants[0].precision => None,
            Backend::Cpu if variant.isa == variants[0].isa => Some(time_cpu(&records, count, setup(variant), bundle)?),
            Backend::Gpu => {
                time_gpu(&setup(variant), bundle).inspect_err(|why| tracing::debug!("not timed: {why}")).ok()
            }
            _ => None,
        };
        let gbps = step_us.map(|step_us| (layer.top_k * layer.source_bytes()) as f64 / step_us / 1e3);
        Ok(Check { format, hidden: layer.hidden, intermediate: layer.intermediate, variant, error, step_us, gbps })
    };
    variants.iter().map(check).collect()
}

fn print_checks(hardware: &Hardware, checks: &[Check]) {
    if checks.is_empty() {
        return println!("This machine can run none of them, so they are not checked.");
    }
    let headings = ["format", "shape", "backend", "precision", "error", "µs/token", "GB/s"];
    let mut table = Table::new(format!("Checked against the f64 reference on {hardware}"), &headings);
    for Check { format, hidden, intermediate, variant, error, step_us, gbps } in checks {
        let names =
            [format.clone(), format!("{hidden}x{intermediate}"), variant.label(), variant.precision.to_string()];
        table.row(names.into_iter().chain([format!("{:.1e}", error.worst()), figure(*step_us), figure(*gbps)]));
    }
    print!("\n{table}");
}
