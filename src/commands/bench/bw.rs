//! `ftgen bench bw`: the CPU kernels beside the memory's ceiling and the link, and the verdict that follows.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use ftgen_checkpoint::{Model, ModelOptions};
use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::CpuExecutor;
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::profile::{Hardware, Profile};
use ftgen_runtime::store::Records;
use ftgen_runtime::{Bundle, Options, Precision};
use rayon::prelude::*;

use super::Common;
use super::bw_report::{Case, Judged, Report};
use super::ceiling::Ceiling;
use super::link::{self, Sides};
use super::measure::{cold_bytes, cold_layers, interleave, median};
use super::replay::Replay;
use super::trace::Trace;
use crate::commands::arguments::one_of;

const DEFAULT_FORMATS: [&str; 4] = ["bf16", "q8_0", "q4_k", "nvfp4"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure this model's formats and geometry, on synthetic weights
    #[arg(long, conflicts_with = "geometry")]
    model: Option<String>,
    /// Hidden size, expert width, experts and top-k; may be repeated
    #[arg(long, value_name = "H,I,E,K", value_parser = geometry, default_value = "2048,768,128,8")]
    geometry: Vec<[usize; 4]>,
    /// Formats [default: the model's, or bf16,q8_0,q4_k,nvfp4]
    #[arg(long, value_delimiter = ',')]
    format: Vec<String>,
    /// Tokens per step
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = up_to(16_384))]
    batch: Vec<usize>,
    /// CPU threads [default: one per physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// CPU tiers [default: the one that would serve]
    #[arg(long, value_name = "TIER", value_delimiter = ',')]
    isa: Vec<String>,
    /// The bound on the relative error [default: fast]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name), ignore_case = true)]
    precision: Option<Precision>,
    /// Replay these routes (safetensors, `ids` [tokens, layers, k]) instead of uniform ones
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0)]
    device: usize,
    /// The weights in rotation [default: 4096, or a quarter of the free memory]
    #[arg(long, value_name = "MIB")]
    footprint: Option<usize>,
    /// Turns that each arm takes; its figure is their median
    #[arg(long, default_value_t = 3, value_parser = up_to(1000))]
    rounds: usize,
    /// The length of a turn
    #[arg(long, value_name = "MS", default_value_t = 60, value_parser = up_to(60_000))]
    turn: usize,
    /// Time only the CPU kernels with dedup on, and leave the profile alone
    #[arg(long)]
    kernels_only: bool,
    /// Store the results in the profile even if other programs keep the machine busy
    #[arg(long)]
    pub even_if_busy: bool,
    /// Take turns with other engines: after set-up, read a batch size per line and print its case
    #[arg(long, hide = true, requires = "kernels_only")]
    paced: bool,
    /// Also time this schedule, as in `knob=value,knob=value`; may be repeated
    #[arg(long, hide = true)]
    vary: Vec<Schedule>,
    #[command(flatten)]
    common: Common,
}

/// One tier's kernels for a layer, under one schedule.
struct Kernels {
    bundle: Bundle,
    options: Options,
    tier: Tier,
    variant: Schedule,
    threads: usize,
}

pub fn up_to(limit: u64) -> RangedU64ValueParser<usize> {
    (1..=limit).into()
}

pub fn geometry(text: &str) -> Result<[usize; 4]> {
    let numbers = text.split(',').map(|number| number.trim().parse()).collect::<Result<Vec<_>, _>>()?;
    numbers.try_into().ok().context("expected four numbers, as in 2048,768,128,8")
}

pub fn run(arguments: Arguments) -> Result<()> {
    let specs = arguments.layers()?;
    let mut options = Options::default();
    (options.threads, options.precision) =
        (arguments.threads.map(usize::from), arguments.precision.unwrap_or_default());
    let nodes = Placement::from(&options).resolve()?.nodes;
    let device = (!arguments.kernels_only).then(|| Device::open(arguments.device));
    let no_gpu = device.as_ref().and_then(|device| device.as_ref().err().map(ToString::to_string));
    let device = device.and_then(Result::ok);
    let hardware = Hardware::new(&options, device.as_ref().map(|device| device.info().name.as_str()))?;
    let mut report = Report::new(hardware.clone(), no_gpu);
    if let Some(device) = &device {
        [report.ceilings.to_gpu_gbps, report.ceilings.from_gpu_gbps] = link::ceilings(device)?.map(Some);
    }
    let mut ceiling = Ceiling::new(&options)?;
    let compile = |spec: &LayerSpec| {
        let problem = Problem { layer: spec.clone(), precision: options.precision };
        let key = |family, device: &Device| Key {
            family,
            problem: problem.clone(),
            target: device.info().target.name.clone(),
        };
        let keys: Vec<_> = device
            .iter()
            .flat_map(|device| [Family::GpuDecode, Family::GpuStep].map(|family| key(family, device)))
            .collect();
        let gpu =
            || crate::commands::precompile::bundle(&keys, ftgen::kernels::tuned_schedules(&options, device.as_ref())?);
        let (cpu, gpu) = rayon::join(|| arguments.compile(&problem, &options), gpu);
        Ok((cpu?, gpu?))
    };
    let kernels = specs.par_iter().map(compile).collect::<Result<Vec<_>>>()?;
    for (spec, (kernels, gpu_bundle)) in specs.iter().zip(&kernels) {
        tracing::info!("measuring {} at {} x {}", spec.format_name(), spec.hidden, spec.intermediate);
        let mut replays =
            arguments.batch.iter().map(|&tokens| arguments.replay(spec, tokens)).collect::<Result<Vec<_>>>()?;
        let mut arms = arguments.arms(kernels)?;
        let layers: Vec<_> =
            cold_layers(spec, cold_bytes(arguments.footprint), &nodes)?.into_iter().map(Arc::new).collect();
        let memory: Vec<_> = layers.iter().map(|layer| layer.bytes()).collect();
        let mut measure = |replay: &mut Replay| {
            let before = ceiling.measure(&memory)?;
            let mut cases = arguments.compare(kernels, &mut arms, replay, &layers)?;
            let ceiling_gbps = f64::midpoint(before, ceiling.measure(&memory)?);
            for case in &mut cases {
                case.ceiling_gbps = ceiling_gbps;
                tracing::debug!("{case}");
            }
            Ok(cases)
        };
        if arguments.paced {
            return serve_turns(&hardware, &mut replays, measure);
        }
        for replay in &mut replays {
            report.cases.extend(measure(replay)?);
        }
        if let Some(device) = &device {
            let Kernels { bundle: cpu_bundle, options, .. } = &kernels[0];
            let bandwidth = Sides { device, gpu_bundle, cpu_bundle, options, layers: &layers }.measure(&mut arms[0])?;
            if arguments.measures_what_is_served() {
                super::busy::store(|profile| profile.set_bandwidth(bandwidth.clone()))?;
            }
            report.verdicts.push(Judged::from(bandwidth));
        }
    }
    report.ceilings.read_gbps = median(report.cases.iter().map(|case| case.ceiling_gbps));
    arguments.common.finish(&report.hardware, &report, &report.tables(), &report.charts())
}

/// The protocol of `benches/cpu/compare.py`.
fn serve_turns(
    hardware: &Hardware,
    replays: &mut [Replay],
    mut measure: impl FnMut(&mut Replay) -> Result<Vec<Case>>,
) -> Result<()> {
    println!("{hardware}");
    for line in std::io::stdin().lines() {
        let tokens: usize = line?.parse()?;
        let replay =
            replays.iter_mut().find(|replay| replay.tokens == tokens).context("that size is not in --batch")?;
        println!("{}", serde_json::to_string(&measure(replay)?[0])?);
    }
    Ok(())
}

impl Arguments {
    /// The different layers to measure.
    fn layers(&self) -> Result<Vec<LayerSpec>> {
        let named = (!self.format.is_empty()).then(|| self.format.iter().map(String::as_str).collect::<Vec<_>>());
        let mut specs = Vec::new();
        if let Some(model) = &self.model {
            for format in named.map_or(vec![None], |formats| formats.into_iter().map(Some).collect()) {
                let mut options = ModelOptions::default();
                options.format = format.map(str::to_owned);
                specs.extend(Model::open(model, &options)?.layers().iter().map(|layer| layer.spec.clone()));
            }
        } else {
            for &geometry in &self.geometry {
                for format in named.as_deref().unwrap_or(&DEFAULT_FORMATS) {
                    specs.push(uniform_or_mixed(format, geometry)?);
                }
            }
        }
        let is_first = |(index, spec): &(usize, &LayerSpec)| !specs[..*index].contains(spec);
        Ok(specs.iter().enumerate().filter(is_first).map(|(_, spec)| spec.clone()).collect())
    }

    fn replay(&self, spec: &LayerSpec, tokens: usize) -> Result<Replay> {
        let Some(path) = &self.trace else { return Ok(Replay::uniform(spec, tokens)) };
        let trace = Trace::read(path)?;
        let (top_k, experts) = (trace.top_k, trace.experts);
        let fits = top_k == spec.top_k && experts <= spec.experts;
        ensure!(fits, "the trace takes {top_k} of {experts} experts, and the layer {} of {}", spec.top_k, spec.experts);
        let steps = (0..trace.steps(tokens)).flat_map(|step| (0..trace.layers).map(move |layer| (step, layer)));
        Ok(Replay::new(spec, tokens, steps.map(|(step, layer)| trace.routes(step, layer, tokens)).collect()))
    }

    fn compile(&self, problem: &Problem, options: &Options) -> Result<Vec<Kernels>> {
        let mut options = options.clone();
        Profile::load().complete(&mut options, problem, |_| true)?;
        let hardware = Hardware::new(&options, None)?;
        let names = if self.isa.is_empty() { vec![options.isa.as_ref()] } else { self.isa.iter().map(Some).collect() };
        let mut wanted = Vec::new();
        for name in names {
            let (tier, _) = Tier::choose(name.map(|name| name.parse()).transpose()?, |_| true)?;
            wanted.extend([Schedule::default()].iter().chain(&self.vary).map(|variant| (tier, variant.clone())));
        }
        let build = |(tier, variant): (Tier, Schedule)| {
            let key = Key { family: Family::Cpu, problem: problem.clone(), target: tier.to_string() };
            let (bundle, mut options) = (self.common.bundle_with(&[key], &hardware, &variant)?, options.clone());
            options.isa = Some(tier.to_string());
            Ok(Kernels { bundle, options, tier, variant, threads: hardware.threads })
        };
        wanted.into_par_iter().map(build).collect()
    }

    /// For each of the kernels, an executor with dedup on, followed by one with dedup off if that is measured.
    fn arms(&self, kernels: &[Kernels]) -> Result<Vec<CpuExecutor>> {
        let arm = |index: usize| {
            let Kernels { bundle, options, .. } = &kernels[index / self.arms_per_case()];
            let mut options = options.clone();
            options.dedup = index.is_multiple_of(self.arms_per_case());
            Ok(CpuExecutor::new(bundle, &options)?)
        };
        (0..kernels.len() * self.arms_per_case()).map(arm).collect()
    }

    fn measures_what_is_served(&self) -> bool {
        self.isa.is_empty() && self.common.set.0.is_empty()
    }

    fn arms_per_case(&self) -> usize {
        if self.kernels_only { 1 } else { 2 }
    }

    fn compare(
        &self,
        kernels: &[Kernels],
        arms: &mut [CpuExecutor],
        replay: &mut Replay,
        layers: &[Arc<Records>],
    ) -> Result<Vec<Case>> {
        // Both arms of a case replay the same steps, as many as the slower fits in a turn.
        let turn = Duration::from_millis(self.turn as u64);
        let fits = arms.iter_mut().map(|arm| replay.steps_in(turn, arm, layers));
        let fits = fits.collect::<Result<Vec<_>>>()?;
        let steps: Vec<_> = fits.chunks(self.arms_per_case()).map(|fits| fits[0].min(fits[fits.len() - 1])).collect();
        let (mut reads, mut spent) = (vec![0.0; arms.len()], vec![Duration::ZERO; arms.len()]);
        let times = interleave(arms.len(), self.rounds, |arm| {
            let (executor, steps) = (&mut arms[arm], steps[arm / self.arms_per_case()]);
            let (before, start) = (executor.expert_reads(), Instant::now());
            let time = replay.time(executor, layers, steps)?;
            spent[arm] += start.elapsed();
            reads[arm] = (executor.expert_reads() - before) as f64 / steps as f64;
            Ok(time)
        })?;

        let spec = &layers[0].spec;
        let case = |(index, &steps): (usize, &usize)| {
            let on = index * self.arms_per_case();
            let off = (!self.kernels_only).then_some(on + 1);
            let (routes, unique) = replay.counts(steps);
            Case {
                format: spec.format_name(),
                hidden: spec.hidden,
                intermediate: spec.intermediate,
                experts: spec.experts,
                top_k: spec.top_k,
                expert_bytes: spec.source_bytes(),
                batch: replay.tokens,
                threads: kernels[index].threads,
                isa: kernels[index].tier,
                variant: kernels[index].variant.to_string(),
                routes: routes.round() as usize,
                unique,
                reuse: routes / unique,
                expert_reads: reads[on],
                expert_reads_no_dedup: off.map(|off| reads[off]),
                step_us: times[on],
                mean_step_us: spent[on].as_secs_f64() * 1e6 / (steps * self.rounds) as f64,
                step_us_no_dedup: off.map(|off| times[off]),
                gbps: unique * spec.source_bytes() as f64 / times[on] / 1e3,
                ceiling_gbps: f64::NAN,
            }
        };
        Ok(steps.iter().enumerate().map(case).collect())
    }
}

/// `format` is one name, or the gate's, the up's and the down's joined by `+`.
fn uniform_or_mixed(format: &str, geometry: [usize; 4]) -> Result<LayerSpec> {
    let parts = format.split('+').map(|name| LayerSpec::uniform(name, geometry)).collect::<Result<Vec<_>, _>>()?;
    ensure!(matches!(parts.len(), 1 | 3), "{format} must name one format, or three joined by +");
    let matrix = |index: usize| parts[index % parts.len()].up.clone();
    let spec = LayerSpec { gate: Some(matrix(0)), up: matrix(1), down: matrix(2), ..parts[0].clone() };
    spec.validate()?;
    Ok(spec)
}
