//! Where a model's parts would live, and what a token would take. Times are in µs, and rates in GB/s.

use anyhow::Result;
use ftgen::Backend;
use ftgen_checkpoint::{Layer, Model};
use ftgen_formats::{LayerSpec, RecordLayout};
use serde::Serialize;

use super::machine::{Gpu, Machine};

/// The engine's buffers and the driver's context.
const WORKING_BYTES: u64 = 1 << 30;

// These are fitted to `bench decode` and to llama.cpp on an H100 host.
const RESIDENT_STEP_US: f64 = 4.0;
const CACHED_STEP_US: f64 = 18.0;
const ENGINE_LAYER_US: f64 = 60.0;
/// The CPU and the link share the host's memory, so the slower one adds only a part of its rate.
const SHARED_RATE: f64 = 0.5;
/// Of our rate, what an engine's own CPU kernels reach on the other weights.
const ENGINE_CPU_SHARE: f64 = 0.7;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Home {
    Ram,
    Gpu,
}

#[derive(Clone, Copy, Serialize)]
pub struct Part {
    /// `None` if the headers do not tell.
    pub bytes: Option<u64>,
    pub home: Home,
    pub is_rough: bool,
}

#[derive(Serialize)]
pub struct Estimate {
    pub architecture: String,
    /// That of most layers.
    pub format: String,
    pub layers: usize,
    pub experts: Part,
    pub other_weights: Part,
    pub kv_cache: Part,
    #[serde(skip)]
    pub has_gpu: bool,
    pub ram_bytes: u64,
    pub fits: bool,
    pub backend: Backend,
    /// The share of the experts that is on the GPU.
    pub cached: f64,
    /// The mean layer's time for one token, as `bench decode` measures it.
    pub step_us: f64,
    pub experts_ms: f64,
    /// Attention and the other weights. `None` if they are unknown, and so not counted in the next.
    pub other_ms: Option<f64>,
    pub tokens_per_s: f64,
}

fn micros(bytes: f64, gbps: f64) -> f64 {
    bytes / gbps / 1e3
}

impl Estimate {
    pub fn ram_beside_experts(&self) -> u64 {
        self.ram_bytes.saturating_sub(self.experts.bytes.unwrap_or(0))
    }

    pub fn new(model: &Model, machine: &mut Machine, context: u64) -> Result<Self> {
        let (layers, description) = (model.layers(), model.description());
        let experts: u64 =
            layers.iter().map(|Layer { spec, .. }| (spec.experts * RecordLayout::new(spec).bytes) as u64).sum();
        let (others, kv_cache) = (description.other_weights, description.kv_cache);
        let (other_bytes, kv_bytes) =
            (others.map(|others| others.bytes), kv_cache.map(|cache| cache.bytes_for(context)));
        let engine_s = [other_bytes, kv_bytes].into_iter().flatten().fold(WORKING_BYTES, u64::saturating_add);

        // The other weights serve every token, so they come first. A card without room for them is of little use.
        // An integrated one caches nothing: it reads every expert in place, or none.
        let gpu =
            machine.gpu.filter(|gpu| gpu.bytes > engine_s.saturating_add(if gpu.shares_ram { experts } else { 0 }));
        let cached = gpu.map_or(0.0, |gpu| ((gpu.bytes - engine_s) as f64 / experts as f64).min(1.0));
        let backend = match gpu {
            None => Backend::Cpu,
            Some(_) if cached == 1.0 => Backend::Gpu,
            Some(_) => Backend::Hybrid,
        };
        let engine_s_home = if gpu.is_some() { Home::Gpu } else { Home::Ram };
        let ram_bytes = match gpu.filter(|gpu| !gpu.shares_ram) {
            // llama.cpp keeps no host copy of what is on the GPU. ftgen does.
            Some(_) if backend == Backend::Gpu && model.gguf_file().is_some() => WORKING_BYTES,
            Some(_) => WORKING_BYTES.saturating_add(experts),
            None => engine_s.saturating_add(experts),
        };

        let alike = |spec: &LayerSpec| layers.iter().filter(|layer| layer.spec == *spec).count();
        let usual = layers.iter().map(|layer| &layer.spec).max_by_key(|spec| alike(spec)).expect("a model has a layer");
        let cpu_gbps = machine.cpu_gbps(usual, layers.len())?;
        let experts_us: f64 = layers.iter().map(|layer| step_us(&layer.spec, cpu_gbps, gpu, cached)).sum();
        let other_us = others.map(|others| {
            let bytes = others.bytes_per_token as f64 + kv_cache.map_or(0, |cache| cache.bytes_for(context / 2)) as f64;
            match gpu {
                Some(gpu) => ENGINE_LAYER_US * layers.len() as f64 + micros(bytes, gpu.memory_gbps),
                None => micros(bytes, ENGINE_CPU_SHARE * cpu_gbps),
            }
        });
        Ok(Self {
            architecture: model.architecture().into(),
            format: usual.format_name(),
            layers: layers.len(),
            experts: Part {
                bytes: Some(experts),
                home: if backend == Backend::Gpu { Home::Gpu } else { Home::Ram },
                is_rough: false,
            },
            other_weights: Part { bytes: other_bytes, home: engine_s_home, is_rough: false },
            kv_cache: Part {
                bytes: kv_bytes,
                home: engine_s_home,
                is_rough: kv_cache.is_some_and(|cache| cache.is_rough),
            },
            has_gpu: machine.gpu.is_some(),
            ram_bytes,
            fits: ram_bytes <= machine.ram_bytes,
            backend,
            cached,
            step_us: experts_us / layers.len() as f64,
            experts_ms: experts_us / 1e3,
            other_ms: other_us.map(|micros| micros / 1e3),
            tokens_per_s: 1e6 / (experts_us + other_us.unwrap_or(0.0)),
        })
    }
}

fn step_us(spec: &LayerSpec, cpu_gbps: f64, gpu: Option<Gpu>, cached: f64) -> f64 {
    let bytes = (spec.top_k * spec.source_bytes()) as f64;
    let Some(Gpu { memory_gbps, link_gbps, .. }) = gpu else { return micros(bytes, cpu_gbps) };
    let hits = micros(cached * bytes, memory_gbps);
    if cached == 1.0 {
        return RESIDENT_STEP_US + hits;
    }
    let together = cpu_gbps.max(link_gbps) + SHARED_RATE * cpu_gbps.min(link_gbps);
    CACHED_STEP_US + hits + micros((1.0 - cached) * bytes, together)
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use ftgen_checkpoint::ModelOptions;
    use ftgen_core::Size;

    use super::*;

    #[test]
    fn an_integrated_gpu_adds_no_memory() {
        let mut options = ModelOptions::default();
        options.format = Some("q4_0".into());
        let model = Model::open("granite-3.1-1b-a400m", &options).unwrap();
        let mut machine = Machine::new(Some(Size(0)), Some(Size(0)), Some(NonZeroUsize::MIN)).unwrap();
        let needed = Estimate::new(&model, &mut machine, 1024).unwrap().ram_bytes;
        for (bytes, expected) in [(needed + 1, (Backend::Gpu, true)), (needed - 1, (Backend::Cpu, false))] {
            let gpu = Gpu { bytes, memory_gbps: 250.0, link_gbps: 100.0, is_measured: true, shares_ram: true };
            (machine.ram_bytes, machine.gpu) = (bytes, Some(gpu));
            let estimate = Estimate::new(&model, &mut machine, 1024).unwrap();
            assert_eq!(((estimate.backend, estimate.fits), estimate.ram_bytes), (expected, needed));
        }
    }
}
