//! The comparison with the f64 reference that `build` and `verify` share.

use std::sync::Arc;

use anyhow::Result;
use ftgen::{Backend, Bundle, Experts, HostStep, Options, Precision};
use ftgen_codegen::Problem;
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::reference::{self, Accuracy, Sample};
use ftgen_runtime::setup::{Decisions, Setup};
use ftgen_runtime::store::Records;

/// Prime, so that a kernel that confuses tokens a tile apart is caught although a prompt repeats them.
const TOKENS: usize = 13;
/// Makes a prompt long enough for the GEMM schedules.
const REPEATS: usize = 20;
/// Of input.
const KINDS: usize = 3;

/// A way to run a layer.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
pub struct Variant {
    pub backend: Backend,
    pub isa: Option<Tier>,
    pub precision: Precision,
}

impl Variant {
    /// The CPU on each tier, and each GPU backend if there is a GPU. The best tier comes first.
    pub fn all(tiers: &[Tier], gpu: bool, only: Option<Precision>) -> Vec<Self> {
        let mut places: Vec<_> = tiers.iter().map(|&tier| (Backend::Cpu, Some(tier))).collect();
        if gpu {
            places.extend([(Backend::Gpu, None), (Backend::Offload, None)]);
            places.extend(tiers.first().map(|&tier| (Backend::Hybrid, Some(tier))));
        }
        let precisions = Precision::named_or_usual(only.as_ref());
        let variants = |(backend, isa)| precisions.iter().map(move |&precision| Self { backend, isa, precision });
        places.into_iter().flat_map(variants).collect()
    }

    pub fn setup(self, layer: &LayerSpec, options: &Options, device: Option<&Device>) -> Setup {
        let mut options = options.clone();
        options.precision = self.precision;
        Setup {
            asked: options,
            decided: Decisions { backend: self.backend, tier: self.isa, ..Decisions::default() },
            devices: Vec::from_iter(device.filter(|_| self.backend != Backend::Cpu).cloned()),
            cards: Vec::new(),
            problems: vec![Problem { layer: layer.clone(), precision: self.precision }],
            fallbacks: vec![],
        }
    }

    pub fn label(self) -> String {
        self.isa.map_or(self.backend.to_string(), |tier| format!("{} {tier}", self.backend))
    }
}

/// Routes that stay among the layer's first experts.
pub fn sample(records: &Records, tokens: usize, seed: u64) -> Sample {
    let experts = records.owned.end;
    Sample::new(&LayerSpec { experts, top_k: records.spec.top_k.min(experts), ..records.spec.clone() }, tokens, seed)
}

/// Gaussian tokens, tokens with an outlier and tokens with large channels, and what the reference makes of them.
pub struct Probe {
    records: Arc<Records>,
    sample: Sample,
    expected: Vec<f64>,
}

pub struct Outcome {
    /// The worst over the kinds of input and the batch sizes.
    pub accuracy: Accuracy,
    /// The output, if it had the same bits at every batch size.
    pub steady_bits: Option<Vec<u32>>,
}

impl Probe {
    pub fn new(records: Arc<Records>, seed: u64) -> Result<Self> {
        let plain = |kind| sample(&records, TOKENS, KINDS as u64 * seed + kind);
        let mut sample = plain(0);
        for other in [plain(1).with_outliers(&records.spec), plain(2).with_channels_against_weights(&records)] {
            sample.x.extend(other.x);
            sample.ids.extend(other.ids);
            sample.weights.extend(other.weights);
        }
        Ok(Self { expected: reference::forward(&records, &sample.step())?, records, sample })
    }

    /// Runs the tokens one by one, as a batch and as a prompt.
    pub fn run(&self, mut setup: Setup, bundle: &Bundle) -> Result<Outcome> {
        if matches!(setup.decided.backend, Backend::Offload | Backend::Hybrid) {
            // A cache that holds some of the experts, so that there are hits, evictions and CPU routes.
            setup.asked.slots.get_or_insert(self.records.owned.len().div_ceil(3));
        }
        let mut experts = Experts::assemble(setup, vec![(0, self.records.clone())], bundle)?;
        let (hidden, top_k) = (self.records.spec.hidden, self.sample.ids.len() / (KINDS * TOKENS));
        let (mut accuracy, mut bits, mut steady) = (Accuracy::default(), Vec::new(), true);
        for kind in 0..KINDS {
            let (values, routes) = (TOKENS * hidden, TOKENS * top_k);
            let x = self.sample.x[kind * values..][..values].repeat(REPEATS);
            let ids = self.sample.ids[kind * routes..][..routes].repeat(REPEATS);
            let weights = self.sample.weights[kind * routes..][..routes].repeat(REPEATS);
            let expected = self.expected[kind * values..][..values].repeat(REPEATS);
            for (tokens, batch) in [(TOKENS, 1), (TOKENS, TOKENS), (TOKENS * REPEATS, TOKENS * REPEATS)] {
                let mut y = vec![f32::NAN; tokens * hidden];
                for (index, y) in y.chunks_mut(batch * hidden).enumerate() {
                    let routes = index * batch * top_k..(index + 1) * batch * top_k;
                    let x = &x[index * y.len()..][..y.len()];
                    experts.forward(0, &HostStep { x, ids: &ids[routes.clone()], weights: &weights[routes] }, y)?;
                }
                accuracy = accuracy.max(Accuracy::of(&y, &expected[..y.len()], hidden));
                if batch == 1 {
                    bits.extend(y.iter().map(|value| value.to_bits()));
                }
                steady &= y.iter().zip(bits[kind * values..].iter().cycle()).all(|(y, &bits)| y.to_bits() == bits);
            }
        }
        Ok(Outcome { accuracy, steady_bits: steady.then_some(bits) })
    }
}
