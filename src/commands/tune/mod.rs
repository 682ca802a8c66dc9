//! `ftgen tune`: sweeps each kernel's knobs, and keeps the winners in the profile.

mod cpu;
mod gpu;
mod report;
mod sweep;
mod switch;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use ftgen_codegen::{Family, Key, Knob, Problem, Schedule};
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::profile::{CpuSetup, Hardware, Profile, Tuned};
use ftgen_runtime::{Options, Precision};
use indicatif::ProgressBar;

use self::cpu::CpuRig;
use self::gpu::GpuRig;
use self::report::Outcome;
use self::sweep::{OutOfTime, Rig, Sweep, Variant};
use self::switch::Switch;
use super::arguments::{ModelArguments, one_of};
use super::bench::measure::cold_bytes;
use super::bench::resident::{ResidentLayer, model_experts};
use super::bench::{Common, busy};
use super::output::count_progress;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The most time to take, such as 90, 90s or 5m
    #[arg(long, default_value = "120s", value_parser = duration, help_heading = "Sweep")]
    budget: Duration,
    /// The kernels to tune [default: all that this machine runs]
    #[arg(long, value_delimiter = ',', help_heading = "Sweep")]
    kernels: Vec<Kind>,
    /// The batch sizes to tune for [default: cpu 1,4,8,64,512; decode 1,4,8,32; prefill 512,4096]
    #[arg(long, value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::from(1..=16_384), help_heading = "Sweep")]
    batch: Vec<usize>,
    /// Try again what earlier sweeps have tried
    #[arg(long, help_heading = "Sweep")]
    again: bool,
    /// Store the results in the profile even if other programs keep the machine busy
    #[arg(long, help_heading = "Sweep")]
    even_if_busy: bool,
    /// The CPU's weights in rotation [default: 4096, or a quarter of the free memory]
    #[arg(long, value_name = "MIB", help_heading = "Sweep")]
    footprint: Option<usize>,
    /// Tune for this many CPU threads [default: the fastest number]
    #[arg(long, help_heading = "Execution")]
    threads: Option<NonZeroUsize>,
    /// Tune this CPU tier [default: the fastest]
    #[arg(long, value_name = "TIER", help_heading = "Execution")]
    isa: Option<String>,
    /// The bound on the relative error [default: fast]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name), ignore_case = true, help_heading = "Execution")]
    precision: Option<Precision>,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0, help_heading = "Execution")]
    device: usize,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    Cpu,
    Decode,
    Prefill,
    /// The batch size at which the GPU turns from decode to prefill kernels
    Switch,
}

struct Tuner<'a> {
    arguments: &'a Arguments,
    /// The model's kinds of layer.
    problems: &'a [Problem],
    /// With the tier and the threads, once they are settled.
    options: Options,
    device: Option<Device>,
    /// When the kernel at hand must yield to the next.
    deadline: Instant,
    bar: ProgressBar,
    outcomes: Vec<Outcome>,
}

fn duration(text: &str) -> Result<Duration> {
    let (number, unit) = text.strip_suffix('m').map_or((text.trim_end_matches('s'), 1.0), |minutes| (minutes, 60.0));
    let seconds = unit * number.parse::<f64>().context("expected a time such as 90, 90s or 5m")?;
    ensure!(seconds > 0.0 && seconds <= 86_400.0, "it must be above zero and at most a day");
    Ok(Duration::from_secs_f64(seconds))
}

pub fn run(arguments: Arguments) -> Result<()> {
    let end = Instant::now() + arguments.budget;
    let mut options = Options::default();
    (options.threads, options.precision) =
        (arguments.threads.map(usize::from), arguments.precision.unwrap_or_default());
    let wanted = arguments.isa.as_deref().map(str::parse).transpose()?;
    options.isa = wanted.and(Some(Tier::choose(wanted, |_| true)?.0.to_string()));
    let layers = ftgen::kernels::distinct_layers(&ftgen::Model { checkpoint: arguments.model.open()? });

    let mut kinds = vec![Kind::Cpu, Kind::Decode, Kind::Prefill, Kind::Switch];
    kinds.retain(|kind| arguments.kernels.is_empty() || arguments.kernels.contains(kind));
    let device = match (kinds != [Kind::Cpu]).then(|| Device::open(arguments.device)).transpose() {
        Err(error) if arguments.kernels.is_empty() => {
            tracing::info!("only the CPU kernels are tuned: {error}");
            kinds.truncate(1);
            None
        }
        device => device?,
    };
    // A profile that cannot be written is better found before the sweep.
    Profile::check_writable()?;
    busy::start(arguments.even_if_busy);
    let bar = count_progress("tuning", arguments.budget.as_secs() as usize);
    let problems: Vec<_> = layers.into_iter().map(|layer| Problem { layer, precision: options.precision }).collect();
    let mut tuner =
        Tuner { arguments: &arguments, problems: &problems, options, device, deadline: end, bar, outcomes: Vec::new() };
    let hardware = tuner.hardware()?;
    let jobs: Vec<_> =
        problems.iter().flat_map(|problem| kinds.iter().map(move |kind| (problem.clone(), *kind))).collect();
    let mut switches = Vec::new();
    for (index, (problem, kind)) in jobs.iter().cloned().enumerate() {
        // Each gets its share of what is left.
        let weight = |kind| if kind == Kind::Switch { 1 } else { 12 };
        let weights: u32 = jobs[index..].iter().map(|(_, kind)| weight(*kind)).sum();
        tuner.deadline = Instant::now() + end.saturating_duration_since(Instant::now()) * weight(kind) / weights;
        match kind {
            Kind::Cpu => tuner.cpu(problem, index == 0)?,
            Kind::Decode => tuner.gpu(Family::GpuDecode, problem, &[1, 4, 8, 32])?,
            Kind::Prefill => tuner.gpu(Family::GpuPrefill, problem, &[512, 4096])?,
            Kind::Switch => switches.extend(Switch::find(&tuner.device()?, &problem, &hardware, end)?),
        }
    }
    tuner.bar.finish_and_clear();
    let report = serde_json::json!({ "hardware": hardware, "profile": Profile::path(), "sweeps": tuner.outcomes, "switches": switches });
    let tables: Vec<_> = tuner.outcomes.iter().map(Outcome::table).chain(switches.iter().map(Switch::table)).collect();
    let charts: Vec<_> =
        tuner.outcomes.iter().filter_map(Outcome::chart).chain(switches.iter().map(Switch::chart)).collect();
    tracing::info!("the profile is {}", Profile::path().display());
    arguments.common.finish(hardware, &report, &tables, &charts)
}

impl Tuner<'_> {
    fn hardware(&self) -> Result<Hardware> {
        Ok(Hardware::new(&self.options, self.device.as_ref().map(|device| device.info().name.as_str()))?)
    }

    fn device(&self) -> Result<Device> {
        self.device.clone().context("there is no GPU")
    }

    fn batches(&self, default: &[usize]) -> Vec<usize> {
        if self.arguments.batch.is_empty() { default.to_vec() } else { self.arguments.batch.clone() }
    }

    fn show(&self, message: String) {
        self.bar.set_position(self.bar.elapsed().as_secs());
        self.bar.set_message(format!("tuning {message}; seconds"));
    }

    /// A model has one tier and one pool, which its `first` kind of layer decides.
    fn cpu(&mut self, problem: Problem, first: bool) -> Result<()> {
        let batches = self.batches(&[1, 4, 8, 64, 512]);
        let (footprint, options) = (cold_bytes(self.arguments.footprint), self.options.clone());
        let (new_rig, mut rig) = (|| CpuRig::new(&problem, &batches, &options, footprint), None);
        if first {
            let known = Profile::load().cpu_setup(&problem, &self.hardware()?).is_some();
            if (self.arguments.again || !known) && self.options.isa.is_none() {
                rig = self.cpu_setup(&problem, &batches, new_rig)?;
            }
            Profile::load().complete(&mut self.options, &problem, |_| true)?;
        }
        let target = self.options.isa.get_or_insert_with(|| Tier::best().to_string()).clone();
        let key = Key { family: Family::Cpu, problem: problem.clone(), target };
        self.schedule(&key, &batches, || rig.map_or_else(new_rig, Ok))
    }

    fn cpu_setup(
        &mut self,
        problem: &Problem,
        batches: &[usize],
        new_rig: impl FnOnce() -> Result<CpuRig>,
    ) -> Result<Option<CpuRig>> {
        let (hardware, mut default) = (self.hardware()?, self.variant("", Schedule::default()));
        default.options.isa = Some(Tier::best().to_string());
        let vary = |best: &Variant, label: String, change: &dyn Fn(&mut Options)| {
            let mut variant = Variant { label, ..best.clone() };
            change(&mut variant.options);
            variant
        };
        let tiers = Tier::available().into_iter().skip(1).filter(|tier| !tier.is_portable()).take(2);
        let all = hardware.threads;
        let counts = BTreeSet::from([all - 1, all * 3 / 4, all / 2]).into_iter();
        let counts: Vec<_> = counts.filter(|count| *count > 0 && self.options.threads.is_none()).collect();
        self.sweep(format!("tier and threads for {problem}"), batches, default, new_rig, |tuner, sweep| {
            tuner.show("CPU tier and threads".into());
            let on =
                |tier: Tier| vary(sweep.best(), format!("isa={tier}"), &|options| options.isa = Some(tier.to_string()));
            sweep.contest(tiers.map(on).collect())?;
            let with = |&count: &usize| {
                vary(sweep.best(), format!("threads={count}"), &|options| options.threads = Some(count))
            };
            sweep.contest(counts.iter().map(with).collect())?;
            let Options { isa, threads, .. } = sweep.best().options.clone();
            let (isa, threads) = (isa.unwrap_or_default(), threads.unwrap_or(all));
            let setup = CpuSetup { hardware, problem: String::new(), isa, threads };
            let setups =
                tuner.problems.iter().map(|problem| CpuSetup { problem: problem.to_string(), ..setup.clone() });
            busy::store(|profile| setups.for_each(|setup| profile.set_cpu_setup(setup)))
        })
    }

    fn gpu(&mut self, family: Family, problem: Problem, default_batches: &[usize]) -> Result<()> {
        let (device, batches) = (self.device()?, self.batches(default_batches));
        let key = Key { family, problem, target: device.info().target.name.clone() };
        let mut layer = None;
        self.schedule(&key, &batches, || {
            let layer =
                layer.insert(ResidentLayer::new(&device, &key.problem.layer, model_experts(&key.problem.layer)?)?);
            GpuRig::new(&device, &key, layer, &batches)
        })
    }

    fn variant(&self, label: impl ToString, schedule: Schedule) -> Variant {
        Variant { label: label.to_string(), schedule, options: self.options.clone() }
    }

    /// Goes on from where the profile says that the kernel's last sweep stopped, and saves after every contest.
    fn schedule<R: Rig>(&mut self, key: &Key, batches: &[usize], new_rig: impl FnOnce() -> Result<R>) -> Result<()> {
        let (hardware, knobs) = (self.hardware()?, ftgen_codegen::knobs(key));
        let profile = Profile::load();
        let resumed = profile.tuned(key, &hardware).filter(|_| !self.arguments.again);
        let mut tried = resumed.map(|tuned| tuned.tried.clone()).unwrap_or_default();
        let stored = Schedule::stored(profile.schedule(key, &hardware), key);
        let setting = |knob: &Knob, value: i64| format!("{}={value}", knob.name);
        let default = self.variant("", Schedule::default());
        self.sweep(key.name(), batches, default, new_rig, |tuner, sweep| {
            let save = |best: &Variant, tried: &BTreeSet<String>| {
                let (hardware, schedule) = (hardware.clone(), best.schedule.0.clone());
                let tuned = Tuned { hardware, kernel: key.name(), schedule, tried: tried.clone() };
                busy::store(|profile| profile.set_schedule(key.family, tuned))
            };
            if !stored.0.is_empty() {
                // It must beat the default again: the templates or the machine may have changed.
                sweep.contest(vec![tuner.variant(&stored, stored.clone())])?;
                if sweep.best().schedule != stored {
                    tried.clear();
                    save(sweep.best(), &tried)?;
                }
            }
            loop {
                let best = sweep.best().schedule.clone();
                let all = knobs.iter().flat_map(|knob| knob.candidates.iter().map(move |value| (knob, *value)));
                let untried = |&(knob, value): &(&Knob, i64)| {
                    value != best.value(&knobs, knob.name) && !tried.contains(&setting(knob, value))
                };
                let variant = |(knob, value)| tuner.variant(setting(knob, value), best.clone().with(knob.name, value));
                // As many as can be compiled at once, which takes a GPU kernel seconds.
                let wave: Vec<_> = all.filter(untried).take(rayon::current_num_threads().max(4)).map(variant).collect();
                let labels: Vec<_> = wave.iter().map(|variant| variant.label.clone()).collect();
                if wave.is_empty() {
                    return Ok(());
                }
                tuner.show(format!("{}: {}", key.family.name(), labels.join(" ")));
                let promising = sweep.contest(wave)?;
                tried.extend(labels.into_iter().filter(|label| !promising.contains(label)));
                save(sweep.best(), &tried)?;
            }
        })
        .map(drop)
    }

    /// Lets `explore` hold contests until it is done or the time is up, and notes the outcome.
    fn sweep<R: Rig>(
        &mut self,
        kernel: String,
        batches: &[usize],
        default: Variant,
        new_rig: impl FnOnce() -> Result<R>,
        explore: impl FnOnce(&Self, &mut Sweep<R>) -> Result<()>,
    ) -> Result<Option<R>> {
        self.show(kernel.clone());
        let mut outcome = Outcome { kernel, batches: batches.to_vec(), ..Outcome::default() };
        let start = || Sweep::new(new_rig()?, batches, default, self.deadline);
        let mut sweep = if Instant::now() < self.deadline { unless_out_of_time(start())? } else { None };
        if let Some(sweep) = &mut sweep {
            outcome.complete = unless_out_of_time(explore(self, sweep))?.is_some();
            (outcome.default_us, outcome.tuned_us) = (sweep.default_us.clone(), sweep.best_us.clone());
            (outcome.schedule, outcome.trials) = (sweep.best().schedule.clone(), std::mem::take(&mut sweep.trials));
        }
        self.outcomes.push(outcome);
        Ok(sweep.map(Sweep::into_rig))
    }
}

fn unless_out_of_time<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if error.is::<OutOfTime>() { Ok(None) } else { Err(error) })
}

/// How many of a step's tokens are consecutive ones. Fewer than 8 are most often a draft that is being checked.
fn draft_window(tokens: usize) -> usize {
    if tokens < 8 { tokens } else { 1 }
}
