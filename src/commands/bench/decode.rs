//! `ftgen bench decode`: all expert layers, token after token, as an engine would run them.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use ftgen_runtime::profile::Hardware;
use ftgen_runtime::setup::Setup;
use ftgen_runtime::store::Records;
use ftgen_runtime::{Backend, DiskReport, Experts, Model, Options, Policy, Wait};
use serde::Serialize;

use super::measure::median;
use super::plot::Chart;
use super::table::{Table, figure, percent};
use super::tokens::{Between, Routes, Tokens, linger};
use super::trace::Trace;
use super::{Common, guesses};
use crate::commands::arguments::{ModelArguments, RunArguments, one_of, share};
use crate::commands::output::{count_progress, load_progress};

/// The tokens that the split is given to adapt after `--slow-cpu` sets in.
const ADAPTING_TOKENS: usize = 50;
/// What is reported of the next layer's router in a large model.
const USUAL_RECALL: f64 = 0.74;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The backends to compare [default: all that this machine has]
    #[arg(long, value_delimiter = ',', value_parser = one_of(Backend::ALL, Backend::name), ignore_case = true, help_heading = "Workload")]
    backend: Vec<Backend>,
    /// The share of the experts that the GPU cache holds, unless --slots is given
    #[arg(long, value_delimiter = ',', value_name = "SHARE", value_parser = share, default_value = "0.25", help_heading = "Workload")]
    cache_rate: Vec<f64>,
    /// Take the routes from a safetensors file with `ids` [tokens, layers, k] [default: uniform]
    #[arg(long, value_name = "FILE", help_heading = "Workload")]
    trace: Option<PathBuf>,
    /// Tokens per step
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1024), help_heading = "Workload")]
    batch: Vec<u32>,
    /// A step's tokens follow each other in the trace, as drafted ones do, rather than belong to separate sequences
    #[arg(long, requires = "trace", help_heading = "Workload")]
    drafts: bool,
    /// Keep the GPU, or on `cpu` one thread, busy for so many µs before each layer, as attention would, and measure with and without looking
    /// ahead. The times leave the gaps out
    #[arg(long, value_delimiter = ',', value_name = "MICROSECONDS", value_parser = clap::value_parser!(u32).range(0..=100_000), help_heading = "Workload")]
    gap_us: Vec<u32>,
    /// Spoil the guesses until they name this share of the routes [default: the trace's guesses, or 0.74 without any]
    #[arg(long, value_delimiter = ',', value_name = "SHARE", value_parser = share, help_heading = "Workload")]
    recall: Vec<f64>,
    /// Timed passes through all layers at batch 1; larger batches get fewer, and a third as many warm up
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..=100_000), help_heading = "Workload")]
    tokens: u32,
    /// Run only the first so many expert layers
    #[arg(long, value_name = "N", help_heading = "Workload")]
    layers: Option<NonZeroUsize>,
    /// Also measure one token's routes repeated, so that every routed expert is cached
    #[arg(long, help_heading = "Workload")]
    all_hits: bool,
    /// Also measure hybrid 50 tokens after its CPU side has become this many times slower
    #[arg(long, value_name = "FACTOR", value_parser = clap::value_parser!(u32).range(2..=1000), help_heading = "Workload")]
    slow_cpu: Option<u32>,
    /// Also measure hybrid with these fixed shares of the misses fetched
    #[arg(long, value_delimiter = ',', value_name = "SHARE", value_parser = share, help_heading = "Execution")]
    fetch_fraction: Vec<f64>,
    /// Which expert a full cache gives up
    #[arg(long, value_parser = one_of(Policy::ALL, Policy::name), default_value = "decayed", help_heading = "Execution")]
    policy: Policy,
    /// How the GPU waits for the CPU
    #[arg(long, value_delimiter = ',', value_parser = one_of(Wait::ALL, Wait::name), default_value = "spin", help_heading = "Execution")]
    wait: Vec<Wait>,
    #[command(flatten)]
    run: RunArguments,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, Serialize)]
struct Case {
    /// As asked; for `auto`, `chosen` says what ran.
    backend: Backend,
    chosen: Backend,
    /// How the case differs from plain serving.
    variant: String,
    cache_rate: Option<f64>,
    batch: usize,
    threads: usize,
    /// Per layer, in the median pass through all layers.
    step_us: f64,
    mean_step_us: f64,
    /// Counting the expert layers alone.
    tokens_per_s: f64,
    hit_rate: Option<f64>,
    fetch_share: Option<f64>,
    gap_us: u32,
    look_ahead: bool,
    /// As the runtime measured it, where it guessed.
    recall: Option<f64>,
    /// With experts on disk: its rate while reads were under way.
    disk_gbps: Option<f64>,
    /// Of the last token in the last layer.
    rel_error: f64,
    fallbacks: Vec<String>,
}

/// What a cache of experts in RAM did during a case.
#[derive(Clone, Copy)]
struct Disk {
    hit_rate: f64,
    gbps: Option<f64>,
}

impl Disk {
    fn between(earlier: DiskReport, now: DiskReport) -> Self {
        let (hits, reads) = ((now.hits - earlier.hits) as f64, (now.reads - earlier.reads) as f64);
        let (bytes, seconds) = (now.read_bytes - earlier.read_bytes, now.reading_seconds - earlier.reading_seconds);
        Self { hit_rate: hits / (hits + reads).max(1.0), gbps: (bytes > 0).then(|| bytes as f64 / seconds / 1e9) }
    }
}

struct Bench<'a> {
    arguments: &'a Arguments,
    model: &'a Model,
    layers: Vec<(usize, Arc<Records>)>,
    trace: Option<Trace>,
    cases: Vec<Case>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (model, mut options) = (Model { checkpoint: arguments.model.open()? }, arguments.run.options());
    let numbers = model.chosen_layers(&options)?.into_iter().map(|layer| layer.number);
    options.layers = Some(numbers.take(arguments.layers.map_or(usize::MAX, usize::from)).collect());
    options.max_decode_tokens = arguments.batch.iter().fold(1, |most, &batch| most.max(batch as usize));
    options.tuned_decode_tokens = false;
    (options.policy, options.workspace_bytes) = (arguments.policy, Some(0));
    let mut trace = arguments.trace.as_deref().map(Trace::read).transpose()?;
    trace.iter_mut().for_each(|trace| trace.drafts = arguments.drafts);
    let chosen = model.chosen_layers(&options)?;
    let fewest = chosen.iter().map(|layer| layer.spec.experts).fold(usize::MAX, usize::min);
    let routed = trace.as_ref().map_or(0, |trace| trace.experts);
    ensure!(routed <= fewest, "the trace routes to {routed} experts, and the model has {fewest}");
    let has_channels = chosen.iter().all(|layer| layer.spec.experts <= layer.spec.hidden);
    ensure!(has_channels || !arguments.guesses(), "--gap-us and --recall need no more experts than channels");

    // The most demanding backend that was asked for finds a missing GPU before the weights are read.
    let needs_gpu = arguments.backend.iter().find(|backend| !matches!(backend, Backend::Cpu | Backend::Auto));
    options.backend = needs_gpu.copied().unwrap_or_default();
    let probe = Setup::choose(&model, &options, None)?;
    let records = ftgen::measure::cold_records(&model, &probe.options(), &load_progress())?;
    let bytes: usize = records.iter().map(|records| records.bytes().len()).sum();
    let mut backends = arguments.backend.clone();
    if backends.is_empty() {
        backends.push(Backend::Cpu);
        probe.fallbacks.iter().for_each(|fallback| tracing::info!("{fallback}"));
        if let Some(device) = probe.device() {
            backends.extend((bytes < device.free_bytes()? / 10 * 9).then_some(Backend::Gpu));
            backends.extend([Backend::Offload, Backend::Hybrid]);
        }
    }

    let layers = chosen.iter().map(|layer| layer.number).zip(records).collect();
    let mut bench = Bench { arguments: &arguments, model: &model, layers, trace, cases: Vec::new() };
    let experts: usize = chosen.iter().map(|layer| layer.spec.experts).sum();
    let sizes = arguments.cache_rate.iter().map(|rate| (rate * experts as f64).round() as usize);
    let sizes: Vec<_> = options.slots.map_or_else(|| sizes.collect(), |slots| vec![slots]);
    let progress = count_progress("measuring backends", backends.len());
    for backend in progress.wrap_iter(backends.into_iter()) {
        let (cached, hybrid) = (!matches!(backend, Backend::Cpu | Backend::Gpu), backend == Backend::Hybrid);
        let fractions = arguments.fetch_fraction.iter().filter(|_| hybrid).map(|&fraction| Some(fraction as f32));
        let waits = &arguments.wait[..if hybrid { arguments.wait.len() } else { 1 }];
        let splits = waits.iter().map(|&wait| (wait, None)).chain(fractions.map(|fraction| (waits[0], fraction)));
        for (wait, fraction) in splits {
            for &slots in &sizes[..if cached { sizes.len() } else { 1 }] {
                let mut options = options.clone();
                (options.backend, options.slots) = (backend, cached.then_some(slots));
                (options.wait, options.fetch_fraction) = (wait, fraction);
                let cache_rate = cached.then_some((slots as f64 / experts as f64).min(1.0));
                if arguments.guesses() && options.look_ahead && (cached || options.host_bytes.is_some()) {
                    let mut plain = options.clone();
                    plain.look_ahead = false;
                    bench.serve(&plain, cache_rate)?;
                }
                bench.serve(&options, cache_rate)?;
            }
        }
    }
    drop(progress);
    let hardware = Hardware::new(&options, probe.device().map(|device| device.info().name.as_str()))?;
    let note = "* of these expert layers alone: an engine also runs attention and the other weights";
    let title = format!("{} layers of {}\n{note}", chosen.len(), probe.problems[0]);
    let (table, chart) = present(title, &bench.cases);
    let report = serde_json::json!({"hardware": hardware, "layers": chosen.len(), "note": note, "cases": bench.cases});
    arguments.common.finish(&hardware, &report, &[table], &[chart])
}

impl Arguments {
    fn guesses(&self) -> bool {
        !(self.gap_us.is_empty() && self.recall.is_empty())
    }
}

impl Bench<'_> {
    /// Each gap with each recall, and the words for it.
    fn surroundings(&self, options: &Options) -> Vec<(Between, Vec<String>)> {
        let Arguments { gap_us, recall, .. } = self.arguments;
        if !self.arguments.guesses() {
            return vec![Default::default()];
        }
        let own = self.trace.as_ref().filter(|trace| trace.has_guesses()).map(Trace::recall);
        let recalls = if recall.is_empty() { vec![own.unwrap_or(USUAL_RECALL)] } else { recall.clone() };
        let mut all = Vec::new();
        for &gap in if gap_us.is_empty() { &[0][..] } else { gap_us } {
            for recall in &recalls[..if options.look_ahead { recalls.len() } else { 1 }] {
                let (gap_words, kept_guesses) = (format!("gap {gap} µs"), Some(recall / own.unwrap_or(1.0)));
                let words =
                    if options.look_ahead { format!("recall {}", percent(*recall)) } else { "no look-ahead".into() };
                all.push((Between { gap: Duration::from_micros(gap.into()), kept_guesses }, vec![gap_words, words]));
            }
        }
        all
    }

    /// Every case of one instance.
    fn serve(&mut self, options: &Options, cache_rate: Option<f64>) -> Result<()> {
        let (arguments, setup) = (self.arguments, Setup::choose(self.model, options, None)?);
        let (device, precision) = (setup.device().cloned(), options.precision);
        let hardware = Hardware::new(options, device.as_ref().map(|device| device.info().name.as_str()))?;
        let keys = setup.keys();
        let mut experts = Experts::assemble(setup, self.layers.clone(), &arguments.common.bundle(&keys, &hardware)?)?;
        for (number, records) in self.layers.iter().filter(|_| arguments.guesses()) {
            experts.set_router(*number, guesses::router(&records.spec))?;
        }
        let mut traits = Vec::from_iter(options.fetch_fraction.map(|fraction| format!("fetch {fraction}")));
        traits.extend((options.wait != Wait::default()).then(|| format!("{} wait", options.wait)));

        let routes = self.trace.as_ref().map_or(Routes::Uniform, Routes::Traced);
        let mut runs: Vec<_> = arguments.batch.iter().map(|&batch| (batch as usize, routes, None)).collect();
        let cached = cache_rate.is_some() && options.fetch_fraction.is_none();
        runs.extend((arguments.all_hits && cached).then_some((runs[0].0, Routes::Repeated, None)));
        let slowing = arguments.slow_cpu.filter(|_| cached && options.backend == Backend::Hybrid);
        runs.extend(slowing.map(|factor| (runs[0].0, routes, Some(factor))));
        let surroundings = self.surroundings(options);
        let runs = runs.into_iter().flat_map(|run| surroundings.iter().map(move |around| (run, around)));
        for ((batch, routes, slowing), (between, words)) in runs {
            let timed = (arguments.tokens as usize / batch).max(arguments.tokens.min(20) as usize);
            let mut tokens = Tokens::new(&mut experts, &self.layers, device.as_ref(), batch, routes, *between)?;
            let mut variant = [&traits[..], words].concat();
            if matches!(routes, Routes::Repeated) {
                variant.push("all hits".into());
                tokens.settle(&mut experts)?;
            }
            tokens.run(&mut experts, timed.div_ceil(3))?;
            if let Some(factor) = slowing {
                variant.push(format!("CPU {factor}x slower"));
                ftgen::measure::CpuHook::install(experts.gpu()?, move |busy| linger(busy * (factor - 1)));
                tokens.run(&mut experts, ADAPTING_TOKENS)?;
            }
            let earlier = experts.report()?;
            let before = earlier.gpu.as_ref().map(|gpu| gpu.total).unwrap_or_default();
            let (times, report) = (tokens.run(&mut experts, timed)?, experts.report()?);
            let stats = report.gpu.as_ref().map(|gpu| gpu.total.since(&before)).unwrap_or_default();
            let (pass_us, depth) = (times.iter().sum::<f64>() / timed as f64, self.layers.len() as f64);
            let disk = report.disk.zip(earlier.disk).map(|(now, earlier)| Disk::between(earlier, now));
            let [then, now] = [&earlier, &report]
                .map(|report| report.gpu.as_ref().and_then(|gpu| gpu.look_ahead).unwrap_or_default());
            let case = Case {
                gap_us: between.gap.as_micros() as u32,
                look_ahead: options.look_ahead,
                recall: (now.routed > then.routed)
                    .then(|| (now.recalled - then.recalled) as f64 / (now.routed - then.routed) as f64),
                backend: options.backend,
                chosen: report.backend,
                variant: variant.join(", "),
                cache_rate,
                batch,
                threads: report.threads,
                step_us: median(times) / depth,
                mean_step_us: pass_us / depth,
                tokens_per_s: batch as f64 * 1e6 / pass_us,
                hit_rate: disk.map(|disk| disk.hit_rate).or(stats.hit_rate()),
                disk_gbps: disk.and_then(|disk| disk.gbps),
                fetch_share: stats.fetch_share(),
                rel_error: tokens.error()?,
                fallbacks: report.fallbacks,
            };
            tracing::debug!("{case:.3?}");
            ensure!(case.rel_error <= 2.0 * precision.tolerance(), "the output is wrong: {case:?}");
            self.cases.push(case);
        }
        Ok(())
    }
}

fn present(title: String, cases: &[Case]) -> (Table, Chart) {
    let headings = ["backend", "cached", "batch", "µs a layer", "mean", "tokens/s*", "hits", "fetched", "error"];
    let mut table = Table::new(title, &headings);
    let mut chart = Chart { title: "Time per layer".into(), y_label: "µs", bars: true, ..Chart::default() };
    let percent = |share: Option<f64>| share.map_or("-".into(), percent);
    for case in cases {
        let mut name = case.backend.to_string();
        for part in [if case.chosen == case.backend { "" } else { case.chosen.name() }, &case.variant] {
            name.extend((!part.is_empty()).then(|| format!(", {part}")));
        }
        name.extend(case.disk_gbps.map(|rate| format!(", disk at {rate:.2} GB/s")));
        let cached = case.cache_rate.map_or(String::new(), |rate| format!(", {} cached", percent(Some(rate))));
        chart.points.push((format!("{name}{cached}"), format!("batch {}", case.batch), case.step_us));
        let times = [case.step_us, case.mean_step_us, case.tokens_per_s].map(figure);
        let last = [percent(case.hit_rate), percent(case.fetch_share), format!("{:.1e}", case.rel_error)];
        table.row([name, percent(case.cache_rate), case.batch.to_string()].into_iter().chain(times).chain(last));
    }
    let fallbacks = std::collections::BTreeSet::from_iter(cases.iter().flat_map(|case| &case.fallbacks));
    fallbacks.iter().for_each(|fallback| tracing::info!("{fallback}"));
    (table, chart)
}
