//! Which kernels a model needs, and building them with the profile's schedules.

use std::sync::atomic::{AtomicUsize, Ordering};

use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::{Device, Target, Vendor};
use ftgen_runtime::profile::{Hardware, Profile};
use ftgen_runtime::setup::Setup;
use rayon::prelude::*;

use crate::{Bundle, Experts, Model, Options, Precision, Progress, Result};

/// What a bundle is built for. The default is this machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Targets {
    /// CPU tiers by name, or `all` or `none`. By default, every tier that this processor has.
    pub cpu: Option<Vec<String>>,
    /// GPUs such as `sm_86`, `8.9`, `RTX 4090` or `gfx1100`, or `none`. By default, this machine's GPU if it has one. Unless
    /// it is `none`, the bundle also gets CUDA and HIP source, which is compiled at load for any other card.
    pub gpu: Option<Vec<String>>,
    /// By default, `Fast` and `Precise`.
    pub precision: Option<Precision>,
}

/// Generates and compiles the kernels of all the model's layers. It reads no weights.
///
/// ```
/// let mut targets = ftgen::Targets::default();
/// (targets.cpu, targets.gpu) = (Some(vec!["avx2".into()]), Some(vec!["none".into()]));
/// let bundle = ftgen::build(&ftgen::Model::open("granite-3.1-1b-a400m")?, &targets)?;
/// # let folder = tempfile::tempdir().unwrap();
/// bundle.save(&folder)?;
/// # Ok::<(), ftgen::Error>(())
/// ```
pub fn build(model: &Model, targets: &Targets) -> Result<Bundle> {
    let device = if targets.has_gpu() { Device::open(0).ok() } else { None };
    let keys = targets.keys(&distinct_layers(model), device.as_ref())?;
    ftgen_codegen::build_or_keep_source(&keys, tuned_schedules(&Options::default(), device.as_ref())?)
}

/// Builds the kernels that these options need here, or takes them from the kernel cache, and loads the experts.
pub fn load(model: &Model, options: &Options) -> Result<Experts> {
    load_with_progress(model, options, &|_| {})
}

/// [`load`], calling `progress` from the threads that read the weights.
pub fn load_with_progress(model: &Model, options: &Options, progress: &(dyn Fn(Progress) + Sync)) -> Result<Experts> {
    compile_and_load(model, options, &|_, _| {}, progress)
}

/// [`load_with_progress`], also calling `compiling(done, total)` with the kernels that are ready.
pub fn compile_and_load(
    model: &Model,
    options: &Options,
    compiling: &(dyn Fn(usize, usize) + Sync),
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Experts> {
    let setup = Setup::choose(model, options, None)?;
    let (keys, schedule) = (setup.keys(), tuned_schedules(options, setup.device())?);
    let done = AtomicUsize::new(0);
    compiling(0, keys.len());
    let build = |key| {
        let unit = ftgen_codegen::build_unit(key, &schedule(key));
        compiling(done.fetch_add(1, Ordering::Relaxed) + 1, keys.len());
        unit
    };
    let build_all = || keys.par_iter().with_max_len(1).map(build).collect::<Result<_>>();
    let bundle = Bundle { units: Placement::from(options).resolve()?.load(build_all)? };
    Experts::load_for(setup, model, &bundle, progress)
}

/// Each key's schedule in this machine's profile.
pub fn tuned_schedules(options: &Options, device: Option<&Device>) -> Result<impl Fn(&Key) -> Schedule + Sync + use<>> {
    let hardware = Hardware::new(options, device.map(|device| device.info().name.as_str()))?;
    let (profile, options) = (Profile::for_options(options), options.clone());
    Ok(move |key: &Key| {
        let threads = profile.tuned_threads(&options, &key.problem, &hardware).unwrap_or(hardware.threads);
        Schedule::stored(profile.schedule(key, &Hardware { threads, ..hardware.clone() }), key)
    })
}

/// Each kind of layer that the model has, once.
pub fn distinct_layers(model: &Model) -> Vec<LayerSpec> {
    distinct(model.checkpoint.layers().iter().map(|layer| layer.spec.clone()))
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

#[doc(hidden)]
impl Targets {
    pub fn has_gpu(&self) -> bool {
        !is_word(self.gpu.as_deref(), "none")
    }

    /// `device` is this machine's GPU.
    pub fn keys(&self, layers: &[LayerSpec], device: Option<&Device>) -> Result<Vec<Key>> {
        let mut targets: Vec<_> = self.tiers()?.iter().map(|tier| (Family::Cpu, tier.name().to_owned())).collect();
        for architecture in self.architectures(device)? {
            targets.extend(Family::GPU.map(|family| (family, architecture.clone())));
        }
        if targets.is_empty() {
            return Err(crate::Error::Input("there is nothing to build: no CPU tier and no GPU".into()));
        }
        let mut keys = Vec::new();
        for layer in layers {
            for &precision in Precision::named_or_usual(self.precision.as_ref()) {
                let problem = Problem { layer: layer.clone(), precision };
                let key = |(family, target)| Key { family, problem: problem.clone(), target };
                keys.extend(distinct(targets.clone()).into_iter().map(key));
            }
        }
        Ok(keys)
    }

    fn tiers(&self) -> Result<Vec<Tier>> {
        match self.cpu.as_deref() {
            None => Ok(Tier::available()),
            names if is_word(names, "all") => Ok(Tier::ALL.to_vec()),
            names if is_word(names, "none") => Ok(Vec::new()),
            Some(names) => names.iter().map(|name| Tier::from_user(name)).collect(),
        }
    }

    fn architectures(&self, device: Option<&Device>) -> Result<Vec<String>> {
        if !self.has_gpu() {
            return Ok(Vec::new());
        }
        let mut names: Vec<_> = match &self.gpu {
            None => device.iter().map(|device| device.info().target.name.clone()).collect(),
            Some(names) => names.iter().map(|name| Ok(Target::from_user(name)?.name)).collect::<Result<_>>()?,
        };
        names.extend([Vendor::Cuda, Vendor::Hip].map(|vendor| vendor.generic().to_owned()));
        Ok(names)
    }
}

fn is_word(names: Option<&[String]>, word: &str) -> bool {
    matches!(names, Some([name]) if name.eq_ignore_ascii_case(word))
}
