//! Settles where a model will run, before any kernel is built or any weight is read.

use crate::bundle::{Family, Key, Problem};
use crate::cpu::tier::Tier;
use crate::gpu::compiler;
use crate::gpu::driver::Device;
use crate::load::{owned, owned_bytes};
use crate::profile::{Hardware, Profile, Served};
use crate::{Backend, Bundle, Model, Options, Result};

/// The share of the GPU's free memory that `auto` lets resident experts take; the engine needs the rest.
const RESIDENT_SHARE: f64 = 0.8;

#[derive(Clone)]
pub struct Setup {
    /// The caller's, with a definite backend and tier, and with what the profile adds.
    pub options: Options,
    /// Absent for the CPU backend.
    pub device: Option<Device>,
    /// The distinct ones among the chosen layers.
    pub problems: Vec<Problem>,
    /// The link's share of a hybrid step's misses, if the profile has measured it.
    pub fetch_fraction: Option<f64>,
    /// What was not as asked or as good as it could be, and why.
    pub fallbacks: Vec<String>,
}

impl Setup {
    /// `bundle` is absent if the kernels are yet to be built.
    pub fn choose(model: &Model, options: &Options, bundle: Option<&Bundle>) -> Result<Self> {
        let open = || if options.current_context { Device::current() } else { Device::open(options.device) };
        Self::choose_on(open, model, options, bundle)
    }

    pub fn choose_on(
        open: impl FnOnce() -> Result<Device>,
        model: &Model,
        options: &Options,
        bundle: Option<&Bundle>,
    ) -> Result<Self> {
        let mut setup =
            Self { options: options.clone(), device: None, problems: vec![], fetch_fraction: None, fallbacks: vec![] };
        let (mut experts, mut bytes) = (0, 0);
        for layer in model.chosen_layers(options)? {
            experts += owned(&layer.spec, options)?.len();
            bytes += owned_bytes(&layer.spec, options)?;
            let problem = Problem { layer: layer.spec.clone(), precision: options.precision };
            if !setup.problems.contains(&problem) {
                setup.problems.push(problem);
            }
        }
        let profile = Profile::load();
        let tier = setup.choose_tier(&profile, bundle);
        if options.backend != Backend::Cpu {
            match open().and_then(|device| Self::check_kernels(&device, &setup.problems, bundle).map(|()| device)) {
                Ok(device) => setup.device = Some(device),
                Err(error) if options.backend == Backend::Auto => {
                    setup.fallbacks.push(format!("no GPU is used: {error}"))
                }
                Err(error) => return Err(error),
            }
        }
        if options.backend == Backend::Auto {
            setup.options.backend = setup.best_backend(&profile, experts, bytes, tier.is_ok())?;
        }
        if let Some(device) = setup.device.as_ref().filter(|_| setup.options.backend == Backend::Hybrid) {
            let hardware = Hardware::new(&setup.options, Some(&device.info().name))?;
            let verdict = profile.verdict(&Served::from(&setup.problems[0].layer), &hardware, None);
            setup.fetch_fraction = verdict.map(|verdict| verdict.fetch_fraction);
        }
        if let Some(device) = &setup.device {
            profile.complete_for_gpu(&mut setup.options, &setup.problems[0], &device.info().name);
        }
        match tier {
            Ok(reasons) if setup.uses_cpu() => setup.fallbacks.extend(reasons),
            Err(error) if setup.uses_cpu() || options.isa.is_some() => return Err(error),
            _ => {}
        }
        Ok(setup)
    }

    pub fn uses_cpu(&self) -> bool {
        matches!(self.options.backend, Backend::Cpu | Backend::Hybrid)
    }

    /// The kernels that this setup runs.
    pub fn keys(&self) -> Vec<Key> {
        let cpu = self.options.isa.iter().filter(|_| self.uses_cpu()).map(|tier| (Family::Cpu, tier));
        let gpu = self.device.iter().flat_map(|device| Family::GPU.map(|family| (family, &device.info().target.name)));
        let keys = |(family, target): (Family, &String)| {
            let key = |problem: &Problem| Key { family, problem: problem.clone(), target: target.clone() };
            self.problems.iter().map(key).collect::<Vec<_>>()
        };
        let gpu = gpu.filter(|(family, _)| *family != Family::GpuPrefill || self.options.uses_prefill());
        cpu.chain(gpu).flat_map(keys).collect()
    }

    /// Sets the tier, and returns why it is not a better one.
    fn choose_tier(&mut self, profile: &Profile, bundle: Option<&Bundle>) -> Result<Vec<String>> {
        let require = |tiers: &[&str]| {
            let check = |bundle: &Bundle| {
                self.problems.iter().try_for_each(|problem| bundle.require(Family::Cpu, problem, tiers).map(drop))
            };
            bundle.map_or(Ok(()), check)
        };
        let offered = |tier: Tier| require(&[tier.name()]).is_ok();
        profile.complete(&mut self.options, &self.problems[0], offered)?;
        let wanted = self.options.isa.as_deref().map(Tier::from_user).transpose()?;
        let usable = wanted.map_or_else(Tier::available, |tier| vec![tier]);
        require(&usable.iter().map(|tier| tier.name()).collect::<Vec<_>>())?;
        let (tier, reasons) = Tier::choose(wanted, offered)?;
        self.options.isa = Some(tier.name().to_owned());
        Ok(reasons)
    }

    /// Finds a missing image or compiler now, rather than after the weights are read.
    pub fn check_kernels(device: &Device, problems: &[Problem], bundle: Option<&Bundle>) -> Result<()> {
        let target = &device.info().target;
        let mut needs_compiler = bundle.is_none();
        for (bundle, problem) in bundle.iter().flat_map(|bundle| problems.iter().map(move |p| (bundle, p))) {
            for family in Family::GPU {
                needs_compiler |=
                    bundle.require(family, problem, &[&target.name, target.vendor.generic()])?.binary.is_none();
            }
        }
        if needs_compiler { compiler::find(target.vendor).map(drop) } else { Ok(()) }
    }

    fn best_backend(&mut self, profile: &Profile, experts: usize, bytes: u64, has_cpu: bool) -> Result<Backend> {
        let Some(device) = &self.device else { return Ok(Backend::Cpu) };
        let room = self.options.cache_bytes.unwrap_or((device.free_bytes()? as f64 * RESIDENT_SHARE) as usize);
        let cached = self.options.slots.map_or(room as f64 / bytes as f64, |slots| slots as f64 / experts as f64);
        if cached >= 1.0 {
            return Ok(Backend::Gpu);
        }
        if !has_cpu {
            self.fallbacks.push("misses are all fetched: the bundle has no kernels for this CPU".into());
            return Ok(Backend::Offload);
        }
        let served = Served::from(&self.problems[0].layer);
        let hardware = Hardware::new(&self.options, Some(&device.info().name))?;
        // Without a measurement, hybrid is the safe choice: its split moves to whichever side is faster.
        let verdict = profile.verdict(&served, &hardware, Some(cached));
        verdict.iter().for_each(|verdict| tracing::debug!("backend {}: {}", verdict.backend, verdict.reason));
        Ok(verdict.map_or(Backend::Hybrid, |verdict| verdict.backend))
    }
}
