//! `ftgen verify`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ftgen::kernels::tuned_schedules;
use ftgen::{Backend, Bundle, Model, Options, Precision};
use ftgen_checkpoint::Layer;
use ftgen_codegen::Key;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::load;
use ftgen_runtime::reference::Accuracy;

use super::arguments::{ExecutionArguments, ModelArguments};
use super::bench::table::Table;
use super::check::{Probe, Variant};
use super::output::{count_progress, load_progress, print_json};
use super::precompile;

#[derive(clap::Args)]
pub struct Arguments {
    /// Check only these layers [default: all; one of each kind if the weights are synthetic]
    #[arg(long, value_delimiter = ',', value_name = "N,..")]
    layer: Option<Vec<usize>>,
    /// Use at most this many of a layer's experts
    #[arg(long, default_value = "32", value_name = "N")]
    experts: NonZeroUsize,
    /// Check these kernels instead of building them
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    execution: ExecutionArguments,
}

#[derive(serde::Serialize)]
struct Check {
    layer: usize,
    format: String,
    #[serde(flatten)]
    variant: Variant,
    error: Accuracy,
    tolerance: f64,
    /// Under `--reproducible`: whether the bits agree wherever they must.
    same_bits: Option<bool>,
    passed: bool,
}

#[derive(serde::Serialize)]
struct Skipped {
    what: String,
    reason: String,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let model = Model { checkpoint: arguments.model.open()? };
    let mut options = arguments.execution.options();
    options.layers = arguments.layer.clone();
    let mut layers = model.chosen_layers(&options)?;
    if model.checkpoint.is_synthetic() && arguments.layer.is_none() {
        let all = layers.clone();
        layers.retain(|layer| all.iter().find(|first| first.spec == layer.spec) == Some(layer));
    }
    let given = arguments.bundle.as_ref().map(Bundle::open).transpose()?;
    let (variants, device, mut skipped) = plan(&options, arguments.execution.tuning.precision, given.as_ref())?;

    let setup = |layer: &Layer, variant: Variant| variant.setup(&layer.spec, &options, device.as_ref());
    let mut keys: Vec<Key> =
        layers.iter().flat_map(|layer| variants.iter().flat_map(|&v| setup(layer, v).keys())).collect();
    keys.sort_by_cached_key(Key::name);
    keys.dedup();
    let build = || precompile::bundle(&keys, tuned_schedules(&options, device.as_ref())?);
    let bundle = given.map_or_else(build, Ok)?;

    let (mut checks, progress) = (Vec::new(), count_progress("checking layers", layers.len()));
    let mut has_checksums = true;
    for layer in model.chosen_layers(&options)?.into_iter().filter(|_| model.checkpoint.is_packed()) {
        has_checksums &= model.checkpoint.check_checksums(layer.number)?;
    }
    if !has_checksums {
        skipped.push(Skipped { what: "checksums".into(), reason: "this packed file has none; pack it again".into() });
    }
    for layer in layers {
        let mut part = options.clone();
        part.layers = Some(vec![layer.number]);
        part.experts = Some(0..layer.spec.experts.min(arguments.experts.get()));
        let records = progress.suspend(|| load::records(&model, &part, &load_progress()))?.remove(0);
        let probe = Probe::new(records, layer.number as u64)?;
        let quantized = layer.spec.matrices().all(|(_, matrix)| !matrix.format.is_float());
        let mut first_bits = Vec::new();
        for &variant in &variants {
            let outcome = probe.run(setup(layer, variant), &bundle)?;
            let same_bits = options.reproducible.then(|| {
                let Some(bits) = outcome.steady_bits else { return !quantized && variant.backend == Backend::Hybrid };
                first_bits.push((variant.precision, bits));
                let first = first_bits.iter().find(|(precision, _)| *precision == variant.precision);
                !quantized || first == first_bits.last()
            });
            let (error, tolerance) = (outcome.accuracy, variant.precision.tolerance());
            let passed = error.meets_for_each_token(variant.precision, &layer.spec) && same_bits != Some(false);
            let format = layer.spec.format_name();
            checks.push(Check { layer: layer.number, format, variant, error, tolerance, same_bits, passed });
        }
        progress.inc(1);
    }
    drop(progress);

    let failed = checks.iter().filter(|check| !check.passed).count();
    if arguments.json {
        print_json(&serde_json::json!({ "passed": failed == 0, "checks": checks, "skipped": skipped }))?;
    } else {
        print(&variants, &checks, &skipped);
    }
    ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
    Ok(())
}

/// What this machine can run of what the options ask for, and why not the rest.
fn plan(
    options: &Options,
    only: Option<Precision>,
    bundle: Option<&Bundle>,
) -> Result<(Vec<Variant>, Option<Device>, Vec<Skipped>)> {
    let mut skipped = Vec::new();
    let lacks = |targets: &[&str]| {
        let has = |bundle: &Bundle| bundle.units.iter().any(|unit| targets.contains(&unit.key.target.as_str()));
        if bundle.is_none_or(has) { Ok(()) } else { Err(format!("the bundle has no kernels for {}", targets[0])) }
    };
    let mut tiers = Vec::new();
    let wanted = options.isa.as_deref().map(Tier::from_user).transpose()?;
    for tier in Tier::ALL.into_iter().rev().filter(|&tier| wanted.is_none_or(|wanted| wanted == tier)) {
        match tier.check().and_then(|()| lacks(&[tier.name()])) {
            Ok(()) => tiers.push(tier),
            Err(reason) => skipped.push(Skipped { what: format!("cpu {tier}"), reason }),
        }
    }
    let open = || {
        let device = Device::open(options.device).map_err(|error| error.to_string())?;
        lacks(&[&device.info().target.name, device.info().target.vendor.generic()]).map(|()| device)
    };
    let device = (options.backend != Backend::Cpu).then(open).transpose().unwrap_or_else(|reason| {
        skipped.push(Skipped { what: "gpu, offload, hybrid".to_owned(), reason });
        None
    });
    let mut variants = Variant::all(&tiers, device.is_some(), only);
    variants.retain(|variant| [Backend::Auto, variant.backend].contains(&options.backend));
    let relevant =
        skipped.iter().skip(if options.backend == Backend::Auto { 0 } else { skipped.len().saturating_sub(1) });
    let reasons: Vec<_> = relevant.map(|Skipped { what, reason }| format!("{what}: {reason}")).collect();
    ensure!(!variants.is_empty() && (wanted.is_none() || !tiers.is_empty()), "cannot check {}", reasons.join("; "));
    Ok((variants, device, skipped))
}

fn print(variants: &[Variant], checks: &[Check], skipped: &[Skipped]) {
    let headings = ["backend", "precision", "layers", "batch", "median token", "worst token", "bound", "result"];
    let mut table = Table::new("Worst relative error against the f64 reference", &headings);
    for &variant in variants {
        let own: Vec<_> = checks.iter().filter(|check| check.variant == variant).collect();
        let worst = own.iter().fold(Accuracy::default(), |worst, check| worst.max(check.error));
        let result = match own.iter().find(|check| !check.passed) {
            None => "ok".to_owned(),
            Some(check) if check.same_bits == Some(false) => format!("FAILED: other bits in layer {}", check.layer),
            Some(check) => format!("FAILED in layer {}", check.layer),
        };
        let figures = [worst.batch, worst.median_token, worst.worst_token, variant.precision.tolerance()]
            .map(|error| format!("{error:.1e}"));
        let names = [variant.label(), variant.precision.to_string(), own.len().to_string()];
        table.row(names.into_iter().chain(figures).chain([result]));
    }
    println!("{table}");
    skipped.iter().for_each(|Skipped { what, reason }| println!("skipped {what}: {reason}"));
}
