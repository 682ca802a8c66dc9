//! What `ftgen bench bw` and `ftgen tune` have measured on this machine, and the rules for applying it.

mod file;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
pub use verdict::{Bandwidth, Overlap, Served, Verdict};

use crate::bundle::{Family, Key, Problem};
use crate::cpu::placement::Placement;
use crate::cpu::tier::Tier;
use crate::cpu::topology::System;
use crate::{Options, Result};

/// Each entry names its hardware, because machines may share a home folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub bandwidths: Vec<Bandwidth>,
    pub cpu_setups: Vec<CpuSetup>,
    pub gpu_switches: Vec<GpuSwitch>,
    pub schedules: Vec<Tuned>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub processor: String,
    pub threads: usize,
    pub gpu: Option<String>,
}

/// The tier and the thread count that run a problem fastest, given `hardware.threads` to choose from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuSetup {
    pub hardware: Hardware,
    pub problem: String,
    pub isa: String,
    pub threads: usize,
}

/// The largest batch at which a resident layer's decode kernels beat its GEMM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSwitch {
    pub hardware: Hardware,
    pub problem: String,
    pub max_decode_tokens: usize,
}

/// The best schedule found so far for one kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuned {
    pub hardware: Hardware,
    pub kernel: String,
    pub schedule: BTreeMap<String, i64>,
    /// The settings, as `knob=value`, that an interrupted sweep need not try again.
    pub tried: BTreeSet<String>,
}

impl Hardware {
    /// This machine, with the threads that `options` give.
    pub fn new(options: &Options, gpu: Option<&str>) -> Result<Self> {
        let threads = Placement::from(options).resolve()?.threads();
        Ok(Self { processor: System::this().processor(), threads, gpu: gpu.map(str::to_owned) })
    }

    /// Whether a kernel of this family runs alike on both.
    fn alike(&self, other: &Self, family: Family) -> bool {
        match family {
            Family::Cpu => (&self.processor, self.threads) == (&other.processor, other.threads),
            _ => self.gpu == other.gpu,
        }
    }
}

impl std::fmt::Display for Hardware {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {} thread{}", self.processor, self.threads, if self.threads == 1 { "" } else { "s" })?;
        self.gpu.iter().try_for_each(|gpu| write!(f, ", {gpu}"))
    }
}

impl Profile {
    /// This machine's, or an empty one if the options decline it.
    pub fn for_options(options: &Options) -> Self {
        if options.ignore_profile { Self::default() } else { Self::load() }
    }

    /// Gives `options` the tuned tier and thread count, where the user chose none and the bundle has `offered` it.
    pub fn complete(&self, options: &mut Options, problem: &Problem, offered: impl Fn(Tier) -> bool) -> Result<()> {
        let hardware = Hardware::new(options, None)?;
        let Some(setup) = self.cpu_setup(problem, &hardware) else { return Ok(()) };
        let usable = setup.isa.parse().is_ok_and(|tier: Tier| tier.check().is_ok() && offered(tier));
        // The bits of float formats depend on the tier, and tuning must not change reproducible ones.
        if usable && !options.reproducible {
            options.isa.get_or_insert_with(|| setup.isa.clone());
        }
        options.threads = options.threads.or(self.tuned_threads(options, problem, &hardware));
        Ok(())
    }

    /// The fastest number of threads, if it is less than the hardware's and the user has chosen none.
    pub fn tuned_threads(&self, options: &Options, problem: &Problem, hardware: &Hardware) -> Option<usize> {
        let threads = self.cpu_setup(problem, hardware)?.threads;
        (options.threads.is_none() && options.cores.is_none() && (1..hardware.threads).contains(&threads))
            .then_some(threads)
    }

    pub fn cpu_setup(&self, problem: &Problem, hardware: &Hardware) -> Option<&CpuSetup> {
        let problem = problem.to_string();
        self.cpu_setups.iter().find(|setup| setup.problem == problem && setup.hardware.alike(hardware, Family::Cpu))
    }

    /// The largest batch at which this card's decode kernels beat its GEMM, for resident experts.
    pub fn decode_tokens(&self, problem: &Problem, gpu: &str) -> Option<usize> {
        let is_ours =
            |switch: &&GpuSwitch| switch.problem == problem.to_string() && switch.hardware.gpu.as_deref() == Some(gpu);
        self.gpu_switches.iter().find(is_ours).map(|switch| switch.max_decode_tokens)
    }

    /// The kernel's entry for this hardware. One for other hardware is logged.
    pub fn tuned(&self, key: &Key, hardware: &Hardware) -> Option<&Tuned> {
        let kernel = key.name();
        let mut entries = self.schedules.iter().filter(|tuned| tuned.kernel == kernel);
        let found = entries.clone().find(|tuned| tuned.hardware.alike(hardware, key.family));
        if let (None, Some(Tuned { hardware: other, .. })) = (found, entries.next()) {
            log_once(format!("{kernel} was tuned on {other}, not on {hardware}, so it keeps its default schedule"));
        }
        found
    }

    /// The knobs that differ from their defaults.
    pub fn schedule(&self, key: &Key, hardware: &Hardware) -> BTreeMap<String, i64> {
        self.tuned(key, hardware).map(|tuned| tuned.schedule.clone()).unwrap_or_default()
    }

    pub fn set_schedule(&mut self, family: Family, new: Tuned) {
        self.schedules.retain(|old| old.kernel != new.kernel || !old.hardware.alike(&new.hardware, family));
        self.schedules.push(new);
    }

    pub fn set_cpu_setup(&mut self, new: CpuSetup) {
        self.cpu_setups.retain(|old| old.problem != new.problem || !old.hardware.alike(&new.hardware, Family::Cpu));
        self.cpu_setups.push(new);
    }

    pub fn set_gpu_switch(&mut self, new: GpuSwitch) {
        self.gpu_switches.retain(|old| old.problem != new.problem || old.hardware.gpu != new.hardware.gpu);
        self.gpu_switches.push(new);
    }

    pub fn set_bandwidth(&mut self, new: Bandwidth) {
        self.bandwidths.retain(|old| (&old.hardware, &old.layer) != (&new.hardware, &new.layer));
        self.bandwidths.push(new);
    }
}

/// Every layer of a model asks the same question.
fn log_once(message: String) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert(message.clone()) {
        tracing::info!("{message}");
    }
}
