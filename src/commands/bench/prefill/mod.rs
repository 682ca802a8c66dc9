//! `ftgen bench prefill`: the strategies of a grouped GEMM, and whole layers on long batches.

mod counts;
mod gemm;
pub mod layer;
mod report;
mod workload;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::profile::{Hardware, Profile};
use ftgen_runtime::{Backend, Bundle};
use rayon::prelude::*;
use report::{Labelled, Report};

use super::Common;
use super::bw::{geometry, up_to};
use crate::commands::arguments::ExecutionArguments;

const DEFAULT_FORMATS: &str = "f16,bf16,int8_sym,int8_asym,int4_sym,int4_asym,int2_sym,int2_asym,fp8_e4m3,fp8_e5m2";
const THRESHOLDS: [u32; 5] = [64, 128, 256, 512, 1024];
/// The largest input or output, which the host holds several times over.
const MOST_VALUES: usize = 1 << 29;
const UNTUNED_THRESHOLD: u32 = 256;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to time
    #[arg(long, value_enum, default_value_t = Workload::Gemm)]
    case: Workload,
    /// The thresholds of pad-and-clip
    #[arg(long, value_enum, default_value_t = Mode::Summary)]
    mode: Mode,
    /// What a grouped GEMM's time includes
    #[arg(long, value_enum, default_value_t = Api::Raw)]
    api: Api,
    /// Formats
    #[arg(long, value_delimiter = ',', default_value = DEFAULT_FORMATS)]
    format: Vec<String>,
    /// The grouped GEMM's rows per expert, as whole numbers [default: 31,440 skewed rows over 238 of 256 experts]
    #[arg(long, value_name = "FILE")]
    counts: Option<PathBuf>,
    /// The grouped GEMM's outputs per row
    #[arg(short, default_value_t = 3072)]
    n: usize,
    /// The grouped GEMM's inputs per row
    #[arg(short, default_value_t = 1536)]
    k: usize,
    /// A whole layer's hidden size, expert width, experts and top-k
    #[arg(long, value_name = "H,I,E,K", value_parser = geometry, default_value = "2048,512,256,8")]
    geometry: [usize; 4],
    /// A whole layer's batch sizes
    #[arg(long, value_delimiter = ',', default_value = "4096", value_parser = up_to(1 << 18))]
    tokens: Vec<usize>,
    /// Time these schedules instead, as in `knob=value,knob=value`; may be repeated
    #[arg(long, hide = true)]
    vary: Vec<Schedule>,
    #[command(flatten)]
    execution: ExecutionArguments,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    /// One grouped GEMM under each strategy; on the CPU, the whole layer of that shape
    Gemm,
    /// A whole layer with uniform routes
    Layer,
    /// Whole layers from pinned host memory with nothing cached, beside the link's rate
    Stream,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// 64, 128, 256, 512 and 1024
    Full,
    /// The tuned one, or 256
    Summary,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Api {
    /// The whole call: validating, allocating, sorting, staging the input, and waiting
    Wrapper,
    /// The products alone, on buffers that are ready
    Raw,
}

/// One format's kernels under one schedule.
struct Variant {
    key: Key,
    schedule: Schedule,
    bundle: Bundle,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let options = arguments.execution.options();
    let device = match options.backend {
        Backend::Cpu => None,
        Backend::Auto if arguments.case != Workload::Stream => {
            Device::open(options.device).inspect_err(|error| tracing::warn!("measuring the CPU: {error}")).ok()
        }
        Backend::Auto | Backend::Gpu => Some(Device::open(options.device)?),
        other => bail!("this benchmark takes --backend cpu or gpu, not {other}; --case stream times offloading"),
    };
    ensure!(device.is_some() || arguments.case != Workload::Stream, "streaming needs a GPU");
    ensure!(device.is_none() || !options.reproducible, "--reproducible never uses the GPU's prefill kernels");
    let hardware = Hardware::new(&options, device.as_ref().map(|device| device.info().name.as_str()))?;
    let counts = arguments.counts.as_deref().map_or_else(|| Ok(counts::skewed()), counts::read)?;
    arguments.check_size(counts.iter().sum())?;
    let variants = arguments.compile(device.as_ref(), &hardware, counts.len())?;
    let sweep = gemm::Sweep::new(&counts, if device.is_some() { arguments.k } else { arguments.n }, arguments.api);

    let (mut products, mut layers) = (Vec::new(), Vec::new());
    let progress = crate::commands::output::count_progress("measuring formats", variants.len());
    for Variant { key, schedule, bundle } in progress.wrap_iter(variants.iter()) {
        let problem = &key.problem;
        if arguments.case == Workload::Gemm {
            let thresholds = arguments.thresholds(key, &hardware);
            let case = match &device {
                Some(device) => sweep.on_gpu(device, bundle, problem, &thresholds),
                None => sweep.on_cpu(&options, bundle, problem, &thresholds),
            }?;
            products.push(Labelled::new(key, schedule, case.rel_error, case)?);
            continue;
        }
        for &tokens in &arguments.tokens {
            let case = match &device {
                Some(device) if arguments.case == Workload::Stream => layer::streamed(device, bundle, problem, tokens),
                Some(device) => layer::Resident::new(device, &problem.layer)?.measure(bundle, problem, tokens),
                None => layer::on_cpu(&options, bundle, problem, tokens),
            }?;
            layers.push(Labelled::new(key, schedule, case.rel_error, case)?);
        }
    }
    drop(progress);
    let report = Report { arguments: &arguments, hardware, target: &variants[0].key.target };
    if arguments.case == Workload::Gemm { report.products(&counts, &products) } else { report.layers(&layers) }
}

impl Arguments {
    fn check_size(&self, rows: usize) -> Result<()> {
        let (rows, width) = match self.case {
            Workload::Gemm => (rows, self.n.max(self.k)),
            _ => (self.tokens.iter().copied().max().unwrap_or(0), self.geometry[0]),
        };
        ensure!(rows.saturating_mul(width) <= MOST_VALUES, "{rows} rows of {width}; the limit is {MOST_VALUES} values");
        Ok(())
    }

    fn compile(&self, device: Option<&Device>, hardware: &Hardware, experts: usize) -> Result<Vec<Variant>> {
        let options = self.execution.options();
        let (family, target) = match device {
            Some(device) => (Family::GpuPrefill, device.info().target.name.clone()),
            None => {
                let wanted = options.isa.as_deref().map(Tier::from_user).transpose()?;
                (Family::Cpu, Tier::choose(wanted, |_| true)?.0.name().to_owned())
            }
        };
        let variant = |(format, schedule): (&String, &Schedule)| {
            let layer = match self.case {
                Workload::Gemm if device.is_some() => gemm::product_layer(format, [self.n, self.k], experts)?,
                Workload::Gemm => LayerSpec::uniform(format, [self.n, self.k, experts, 1])?,
                _ => LayerSpec::uniform(format, self.geometry)?,
            };
            let key = Key { family, problem: Problem { layer, precision: options.precision }, target: target.clone() };
            let set = Schedule(self.common.set.0.clone().into_iter().chain(schedule.0.clone()).collect());
            let bundle = Common { set, json: false, plot: None }.bundle(std::slice::from_ref(&key), hardware)?;
            Ok(Variant { key, schedule: schedule.clone(), bundle })
        };
        let schedules = if self.vary.is_empty() { &[Schedule::default()] } else { &self.vary[..] };
        let pairs = self.format.iter().flat_map(|format| schedules.iter().map(move |schedule| (format, schedule)));
        pairs.collect::<Vec<_>>().into_par_iter().with_max_len(1).map(variant).collect()
    }

    /// Summaries take the threshold that `ftgen tune` last chose for the format on this hardware.
    fn thresholds(&self, key: &Key, hardware: &Hardware) -> Vec<u32> {
        if self.mode == Mode::Full {
            return THRESHOLDS.to_vec();
        }
        let prefix = format!("{}_{}_", key.family.name(), key.problem.layer.down.format.name);
        let profile = Profile::load();
        let tuned =
            profile.schedules.iter().rfind(|tuned| tuned.hardware == *hardware && tuned.kernel.starts_with(&prefix));
        let threshold = self.common.set.0.get("threshold").or_else(|| tuned?.schedule.get("threshold"));
        vec![threshold.filter(|threshold| **threshold > 0).map_or(UNTUNED_THRESHOLD, |&threshold| threshold as u32)]
    }
}

/// A multiplication and an addition for each weight of each route.
fn layer_flops(layer: &LayerSpec, routes: usize) -> f64 {
    2.0 * (layer.matrices().count() * layer.hidden * layer.intermediate) as f64 * routes as f64
}
