//! Settles where a model will run, before any kernel is built or any weight is read.

use std::collections::BTreeSet;

use ftgen_core::Size;

use crate::bundle::{Family, Key, Problem};
use crate::cpu::tier::Tier;
use crate::gpu::cache::sizing::CacheSize;
use crate::gpu::compiler;
use crate::gpu::decode::usual_decode_tokens;
use crate::gpu::driver::Device;
use crate::gpu::executor::most_overhead_bytes;
use crate::load::{advice_to_pack, owned, owned_bytes};
use crate::profile::{Hardware, Profile, Served};
use crate::{Backend, Bundle, Error, Model, Options, Precision, Result, host_cache, memory};

#[derive(Clone)]
pub struct Setup {
    /// The caller's options, unchanged.
    pub asked: Options,
    pub decided: Decisions,
    /// In the order of their first layers. The CPU backend has none.
    pub devices: Vec<Device>,
    /// For each chosen layer, its place among those. Layers past the end are on the first.
    pub cards: Vec<usize>,
    /// The distinct ones among the chosen layers.
    pub problems: Vec<Problem>,
    /// What was not as asked or as good as it could be, and why.
    pub fallbacks: Vec<String>,
}

/// What the options left open, settled from the machine, the bundle and the profile.
#[derive(Clone, Debug, Default)]
pub struct Decisions {
    /// Never `Auto`.
    pub backend: Backend,
    pub tier: Option<Tier>,
    /// Only where the profile has a better figure than the options imply; so too the next.
    pub threads: Option<usize>,
    pub max_decode_tokens: Option<usize>,
    /// The link's share of a hybrid step's misses, if the profile has measured it.
    pub fetch_fraction: Option<f64>,
    /// The RAM for the experts, if the others stay on disk.
    pub host_bytes: Option<usize>,
}

/// The experts of one card's layers.
#[derive(Clone, Copy, Default)]
struct Share {
    experts: usize,
    bytes: u64,
}

/// The distinct ordinals of so many layers' GPUs, and each layer's place among them.
fn place_layers(layers: usize, options: &Options) -> Result<(Vec<usize>, Vec<usize>)> {
    let wanted = options.devices.clone().unwrap_or_else(|| vec![options.device; layers]);
    if wanted.len() != layers {
        return Err(Error::Input(format!("the option `devices` names {} GPUs for {layers} layers", wanted.len())));
    } else if options.devices.is_some() && options.current_context {
        return Err(Error::Input("the options `devices` and `current_context` exclude each other".into()));
    }
    let mut ordinals = Vec::new();
    let place = |ordinal| {
        ordinals.iter().position(|&known| known == ordinal).unwrap_or_else(|| {
            ordinals.push(ordinal);
            ordinals.len() - 1
        })
    };
    let cards = wanted.into_iter().map(place).collect();
    Ok((ordinals, cards))
}

impl Setup {
    /// `bundle` is absent if the kernels are yet to be built.
    pub fn choose(model: &Model, options: &Options, bundle: Option<&Bundle>) -> Result<Self> {
        let open = |ordinal| if options.current_context { Device::current() } else { Device::open(ordinal) };
        Self::choose_on(open, model, options, bundle)
    }

    /// `open` is given each of the options' ordinals once.
    pub fn choose_on(
        open: impl Fn(usize) -> Result<Device>,
        model: &Model,
        options: &Options,
        bundle: Option<&Bundle>,
    ) -> Result<Self> {
        let layers = model.chosen_layers(options)?;
        let (ordinals, cards) = place_layers(layers.len(), options)?;
        let decided = Decisions { backend: options.backend, ..Decisions::default() };
        let mut setup =
            Self { asked: options.clone(), decided, devices: vec![], cards, problems: vec![], fallbacks: vec![] };
        let mut shares = vec![Share::default(); ordinals.len()];
        for (layer, &card) in layers.into_iter().zip(&setup.cards) {
            shares[card].experts += owned(&layer.spec, options)?.len();
            shares[card].bytes += owned_bytes(&layer.spec, options)?;
            let problem = Problem { layer: layer.spec.clone(), precision: options.precision };
            if !setup.problems.contains(&problem) {
                setup.problems.push(problem);
            }
        }
        let profile = Profile::for_options(options);
        let tier = setup.choose_tier(&profile, bundle);
        if options.backend != Backend::Cpu {
            let usable = |device| Self::check_kernels(&device, &setup.problems, bundle).map(|()| device);
            match ordinals.into_iter().map(|ordinal| open(ordinal).and_then(usable)).collect() {
                Ok(devices) => setup.devices = devices,
                Err(error) if options.backend == Backend::Auto => {
                    setup.fallbacks.push(format!("no GPU is used: {error}"))
                }
                Err(error) => return Err(error),
            }
        }
        if options.backend == Backend::Auto {
            setup.decided.backend = setup.best_backend(&profile, &shares, tier.is_ok())?;
        }
        setup.choose_host_bytes(model, shares.iter().map(|share| share.bytes).sum())?;
        if let Some(device) = setup.devices.first() {
            let (problem, card) = (&setup.problems[0], &device.info().name);
            if setup.decided.backend == Backend::Hybrid {
                let hardware = Hardware::new(&setup.options(), Some(card))?;
                let verdict = profile.verdict(&Served::from(&problem.layer), &hardware, None);
                setup.decided.fetch_fraction = verdict.map(|verdict| verdict.fetch_fraction);
            }
            // With a cache, the GEMM streams its experts and cannot be captured, so the switch stays where it was.
            if setup.decided.backend == Backend::Gpu && options.tuned_decode_tokens {
                let usual = usual_decode_tokens(&problem.layer, device, options.max_decode_tokens);
                let usual = usual.filter(|_| options.uses_prefill());
                setup.decided.max_decode_tokens = profile.decode_tokens(problem, card).or(usual);
            }
        }
        if options.precision == Precision::Fp8 && (setup.devices.is_empty() || !options.uses_prefill()) {
            setup.fallbacks.push("nothing is multiplied in FP8: only a GPU's prefill kernels do that".into());
        }
        match tier {
            Ok(reasons) if setup.uses_cpu() => setup.fallbacks.extend(reasons),
            Err(error) if setup.uses_cpu() || options.isa.is_some() => return Err(error),
            _ => {}
        }
        Ok(setup)
    }

    /// The options that the executors run with: those that were asked for, with the decisions filled in.
    pub fn options(&self) -> Options {
        let (asked, decided) = (&self.asked, &self.decided);
        Options {
            backend: decided.backend,
            isa: decided.tier.map(|tier| tier.name().to_owned()),
            threads: asked.threads.or(decided.threads),
            max_decode_tokens: decided.max_decode_tokens.unwrap_or(asked.max_decode_tokens),
            host_bytes: decided.host_bytes,
            ..asked.clone()
        }
    }

    /// The first GPU.
    pub fn device(&self) -> Option<&Device> {
        self.devices.first()
    }

    /// The place among `devices` of the layer at an index.
    pub fn card_of(&self, layer: usize) -> usize {
        self.cards.get(layer).copied().unwrap_or(0)
    }

    /// Forgets the chosen layers at the other indices, which could not be loaded.
    pub fn keep_layers(&mut self, is_kept: impl Fn(usize) -> bool) {
        self.cards = (0..self.cards.len()).filter(|&layer| is_kept(layer)).map(|layer| self.cards[layer]).collect();
    }

    pub fn uses_cpu(&self) -> bool {
        matches!(self.decided.backend, Backend::Cpu | Backend::Hybrid)
    }

    /// The kernels that this setup runs.
    pub fn keys(&self) -> Vec<Key> {
        let cpu = self.decided.tier.iter().filter(|_| self.uses_cpu()).map(|tier| (Family::Cpu, tier.name()));
        let targets = BTreeSet::from_iter(self.devices.iter().map(|device| &*device.info().target.name));
        let gpu = targets.into_iter().flat_map(|target| Family::GPU.map(|family| (family, target)));
        let keys = |(family, target): (Family, &str)| {
            let key = |problem: &Problem| Key { family, problem: problem.clone(), target: target.to_owned() };
            self.problems.iter().map(key).collect::<Vec<_>>()
        };
        let gpu = gpu.filter(|(family, _)| *family != Family::GpuPrefill || self.asked.uses_prefill());
        cpu.chain(gpu).flat_map(keys).collect()
    }

    /// Leaves experts on disk if their `bytes` are more than was asked, or than there is.
    fn choose_host_bytes(&mut self, model: &Model, bytes: u64) -> Result<()> {
        let Some(budget) = host_cache::budget(bytes, &self.asked, memory::available()) else { return Ok(()) };
        match (model.checkpoint.is_packed(), self.decided.backend) {
            (true, Backend::Gpu) if self.devices.iter().any(|device| self.asked.reads_in_place(device)) => {
                let needs = "a GPU that reads the experts in place needs all of them in RAM";
                if self.asked.backend != Backend::Auto {
                    return Err(Error::Memory(format!("{needs}; use the backend cpu")));
                }
                self.fallbacks.push(format!("no GPU is used: {needs}"));
                (self.decided.backend, self.devices) = (Backend::Cpu, Vec::new());
            }
            // The mapping is read once.
            (true, Backend::Gpu) => return Ok(()),
            (true, _) => {}
            // Loading knows what a hand-over frees, and refuses what does not fit.
            _ if self.asked.host_bytes.is_none() => return Ok(()),
            _ => {
                let (size, advice) = (Size(bytes), advice_to_pack(bytes));
                return Err(Error::Memory(format!("the experts take {size}, past the option `host_bytes`. {advice}")));
            }
        }
        self.decided.host_bytes = Some(budget);
        Ok(())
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
        let mut tuned = self.asked.clone();
        profile.complete(&mut tuned, &self.problems[0], offered)?;
        let wanted = tuned.isa.as_deref().map(Tier::from_user).transpose()?;
        let usable = wanted.map_or_else(Tier::available, |tier| vec![tier]);
        require(&usable.iter().map(|tier| tier.name()).collect::<Vec<_>>())?;
        let (tier, reasons) = Tier::choose(wanted, offered)?;
        self.decided.tier = Some(tier);
        // An OpenMP team keeps its size.
        self.decided.threads = tuned.threads.filter(|_| !self.asked.openmp);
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
        if needs_compiler { compiler::find_for_driver(target.vendor).map(drop) } else { Ok(()) }
    }

    /// The part of its share of the experts that a card has room for.
    fn cached(&self, device: &Device, share: Share) -> Result<f64> {
        let overhead = if self.asked.reserve_bytes.is_some() { most_overhead_bytes(device, &self.asked) } else { 0 };
        Ok(match CacheSize::of(&self.asked, device.free_bytes()?.saturating_sub(overhead)) {
            _ if self.asked.reads_in_place(device) => 1.0,
            CacheSize::Slots(slots) => slots as f64 / share.experts as f64,
            CacheSize::Bytes(room) => room as f64 / share.bytes as f64,
        })
    }

    fn best_backend(&mut self, profile: &Profile, shares: &[Share], has_cpu: bool) -> Result<Backend> {
        let Some(device) = self.devices.first() else { return Ok(Backend::Cpu) };
        let mut cached = f64::INFINITY;
        for (device, &share) in self.devices.iter().zip(shares) {
            cached = cached.min(self.cached(device, share)?);
        }
        if cached >= 1.0 {
            return Ok(Backend::Gpu);
        }
        if !has_cpu {
            self.fallbacks.push("misses are all fetched: the bundle has no kernels for this CPU".into());
            return Ok(Backend::Offload);
        }
        let served = Served::from(&self.problems[0].layer);
        let hardware = Hardware::new(&self.options(), Some(&device.info().name))?;
        // Without a measurement, hybrid is the safe choice: its split moves to whichever side is faster.
        let verdict = profile.verdict(&served, &hardware, Some(cached));
        verdict.iter().for_each(|verdict| tracing::debug!("backend {}: {}", verdict.backend, verdict.reason));
        Ok(verdict.map_or(Backend::Hybrid, |verdict| verdict.backend))
    }
}
