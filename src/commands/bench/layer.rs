//! `ftgen bench layer`: one layer whose experts are all on the GPU.

use anyhow::{Result, ensure};
use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::profile::Hardware;
use ftgen_runtime::{Options, Precision};
use rayon::prelude::*;
use serde::Serialize;

use super::Common;
use super::bw::geometry;
use super::plot::Chart;
use super::resident::{ResidentLayer, model_experts};
use super::table::{Table, figure};
use crate::commands::arguments::one_of;

#[derive(clap::Args)]
pub struct Arguments {
    /// Hidden size, expert width, experts and routes per token; may be repeated
    #[arg(long, value_name = "H,I,E,K", value_parser = geometry, default_value = "2048,512,256,8")]
    geometry: Vec<[usize; 4]>,
    /// Weight formats, or `all`
    #[arg(long, value_delimiter = ',', default_value = "nvfp4,q4_k")]
    format: Vec<String>,
    /// Tokens per step
    #[arg(long, value_delimiter = ',', default_value = "1,8,64", value_parser = clap::value_parser!(u32).range(1..=4096))]
    batch: Vec<u32>,
    /// The bound on the relative error: 2.5e-2 or 6e-3 [default: fast]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name), ignore_case = true)]
    precision: Option<Precision>,
    /// Do not compare a token of each case with the f64 reference
    #[arg(long)]
    no_check: bool,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0)]
    device: usize,
    /// Also measure with these changes to the schedule; may be repeated
    #[arg(long, hide = true)]
    vary: Vec<Schedule>,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Case {
    format: String,
    hidden: usize,
    intermediate: usize,
    experts: usize,
    top_k: usize,
    batch: usize,
    #[serde(skip_serializing_if = "String::is_empty")]
    variant: String,
    /// The mean number of distinct experts in a step.
    unique: f64,
    step_us: f64,
    /// Source bytes of the distinct experts over `step_us`.
    gbps: f64,
    rel_error: Option<f64>,
}

impl Arguments {
    fn problems(&self) -> Result<Vec<Problem>> {
        let formats: Vec<_> = match self.format.as_slice() {
            [all] if all == "all" => ftgen_formats::Format::names().collect(),
            named => named.iter().map(String::as_str).collect(),
        };
        let precision = self.precision.unwrap_or_default();
        let problem = |format, geometry| Ok(Problem { layer: LayerSpec::uniform(format, geometry)?, precision });
        self.geometry.iter().flat_map(|&geometry| formats.iter().map(move |format| problem(format, geometry))).collect()
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let problems = arguments.problems()?;
    let device = Device::open(arguments.device)?;
    let hardware = Hardware::new(&Options::default(), Some(&device.info().name))?;
    let variants = [vec![Schedule::default()], arguments.vary.clone()].concat();
    let target = &device.info().target.name;
    let keys: Vec<_> = problems
        .into_iter()
        .map(|problem| Key { family: Family::GpuDecode, problem, target: target.clone() })
        .collect();
    let build = |variant| arguments.common.bundle_with(&keys, &hardware, variant);
    let (bundles, models) = rayon::join(
        || variants.par_iter().map(build).collect::<Result<Vec<_>>>(),
        || keys.par_iter().map(|key| model_experts(&key.problem.layer)).collect::<Result<Vec<_>>>(),
    );
    let bundles = bundles?;

    let mut cases = Vec::new();
    for (Key { problem, .. }, models) in keys.iter().zip(models?) {
        let layer = ResidentLayer::new(&device, &problem.layer, models)?;
        let LayerSpec { hidden, intermediate, experts, top_k, .. } = problem.layer;
        for batch in arguments.batch.iter().map(|&batch| batch as usize) {
            let steps = layer.steps(batch)?;
            let expected = (!arguments.no_check).then(|| steps.expected()).transpose()?;
            for (variant, bundle) in variants.iter().zip(&bundles) {
                let step_us = steps.time(bundle, problem)?;
                let rel_error = expected.as_ref().map(|expected| steps.error(expected)).transpose()?;
                let accurate = rel_error.is_none_or(|error| error <= problem.precision.tolerance());
                ensure!(accurate, "{problem} at batch {batch} is wrong: its error is {}", figure(rel_error));
                let (format, variant, unique) = (problem.layer.format_name(), variant.to_string(), steps.unique());
                let gbps = unique * problem.layer.source_bytes() as f64 / step_us / 1e3;
                tracing::info!(
                    "{format} {hidden}x{intermediate} batch {batch}: {step_us:.1} µs, {gbps:.0} GB/s {variant}"
                );
                cases.push(Case {
                    format,
                    hidden,
                    intermediate,
                    experts,
                    top_k,
                    batch,
                    variant,
                    unique,
                    step_us,
                    gbps,
                    rel_error,
                });
            }
        }
    }
    arguments.common.finish(&hardware, &serde_json::json!({ "cases": cases }), &[table(&cases)], &[chart(&cases)])
}

fn label(case: &Case) -> String {
    format!("{} {}x{} {}", case.format, case.hidden, case.intermediate, case.variant).trim_end().to_owned()
}

fn table(cases: &[Case]) -> Table {
    let headings = ["layer", "batch", "experts read", "µs", "GB/s", "error"];
    let mut table = Table::new("One resident layer, under graph replay", &headings);
    for case in cases {
        let error = case.rel_error.map_or("-".into(), |error| format!("{error:.1e}"));
        let figures = [case.unique, case.step_us, case.gbps].map(figure);
        table.row([label(case), case.batch.to_string()].into_iter().chain(figures).chain([error]));
    }
    table
}

fn chart(cases: &[Case]) -> Chart {
    let points = cases.iter().map(|case| (label(case), case.batch.to_string(), case.gbps)).collect();
    Chart { title: "One resident layer".into(), x_label: "batch", y_label: "GB/s", bars: true, points, level: None }
}
