//! The sizes and rates that a plan rests on: measured here where they can be, and otherwise assumed.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use ftgen::{Backend, Options, Precision};
use ftgen_core::Size;
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::gpu::driver::{Device, Transfer};
use ftgen_runtime::memory;
use ftgen_runtime::profile::Hardware;
use ftgen_runtime::store::Records;
use serde::Serialize;

use crate::commands::bench::link;
use crate::commands::bench::measure::interleave;
use crate::commands::bench::one_token::time_cpu;
use crate::commands::check::Variant;

/// A desktop card on PCIe 4 with 16 lanes.
const USUAL_GPU: Gpu = Gpu { bytes: 0, memory_gbps: 500.0, link_gbps: 24.0, is_measured: false, shares_ram: false };
/// Far more than a card's cache holds.
const COPY_BYTES: usize = 256 << 20;

#[derive(Serialize)]
pub struct Machine {
    pub hardware: Hardware,
    pub ram_bytes: u64,
    pub gpu: Option<Gpu>,
    #[serde(skip)]
    options: Options,
    #[serde(skip)]
    timed: Vec<(LayerSpec, f64)>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Gpu {
    pub bytes: u64,
    pub memory_gbps: f64,
    pub link_gbps: f64,
    pub is_measured: bool,
    /// An integrated GPU's memory is the RAM.
    pub shares_ram: bool,
}

impl Machine {
    pub fn new(ram: Option<Size>, vram: Option<Size>, threads: Option<NonZeroUsize>) -> Result<Self> {
        let mut options = Options::default();
        options.threads = threads.map(usize::from);
        let device = if vram == Some(Size(0)) { None } else { Device::open(0).ok() };
        let here = device.as_ref().map(|device| {
            let bytes = device.free_bytes()? as u64;
            let measured = Gpu::measure(device).inspect_err(|error| tracing::warn!("the GPU is not measured: {error}"));
            anyhow::Ok(Gpu { bytes, shares_ram: device.info().integrated, ..measured.unwrap_or(USUAL_GPU) })
        });
        let ram_bytes =
            ram.map(|size| size.0).or_else(memory::available).context("the free memory is unknown; give --ram")?;
        let gpu = match (here.transpose()?, vram) {
            (Some(gpu), None) if gpu.shares_ram => Some(Gpu { bytes: ram_bytes, ..gpu }),
            (gpu, None) => gpu,
            (gpu, Some(Size(bytes))) => {
                (bytes > 0).then_some(Gpu { bytes, shares_ram: false, ..gpu.unwrap_or(USUAL_GPU) })
            }
        };
        let hardware = Hardware::new(&options, device.as_ref().map(|device| device.info().name.as_str()))?;
        Ok(Self { hardware, ram_bytes, gpu, options, timed: Vec::new() })
    }

    /// The GB/s at which this machine's CPU computes one token, in a model with `count` such layers.
    pub fn cpu_gbps(&mut self, spec: &LayerSpec, count: usize) -> Result<f64> {
        if let Some((_, gbps)) = self.timed.iter().find(|(timed, _)| timed == spec) {
            return Ok(*gbps);
        }
        let variant = Variant { backend: Backend::Cpu, isa: Some(Tier::best()), precision: Precision::Fast };
        let setup = variant.setup(spec, &self.options, None);
        let bundle = ftgen_codegen::build_bundle(&setup.keys(), ftgen::kernels::tuned_schedules(&self.options, None)?)?;
        let micros = time_cpu(&Records::random(spec, 0, spec.experts.min(2))?, count, setup, &bundle)?;
        let gbps = (spec.top_k * spec.source_bytes()) as f64 / micros / 1e3;
        self.timed.push((spec.clone(), gbps));
        Ok(gbps)
    }

    pub fn assumptions(&self) -> Vec<String> {
        let Hardware { processor, threads, .. } = &self.hardware;
        let mut lines = vec![format!("The CPU is this machine's ({processor}), timed just now on {threads} threads.")];
        if let Some(Gpu { memory_gbps, link_gbps, is_measured, .. }) = self.gpu {
            let source = if is_measured { "as measured on this machine's" } else { "as is usual for a desktop card" };
            lines.push(format!(
                "The GPU's memory reads {memory_gbps:.0} GB/s and its link {link_gbps:.0} GB/s, {source}."
            ));
            lines.push(
                "Every expert is as likely as any other. Real text repeats some, so the cache does better.".into(),
            );
        }
        lines.push("One sequence is decoded, with half the context filled and 16-bit keys and values.".into());
        lines.push("The time outside the experts is the engine's, and is a rough figure for llama.cpp.".into());
        lines
    }
}

impl Gpu {
    fn measure(device: &Device) -> Result<Self> {
        let (from, to, stream) = (device.allocate(COPY_BYTES)?, device.allocate(COPY_BYTES)?, device.stream()?);
        // SAFETY: both buffers have that size, and outlive the wait in `time`.
        let copy = || unsafe { stream.copy(Transfer::OnDevice { to: to.ptr(), from: from.ptr() }, COPY_BYTES) };
        let seconds = interleave(1, 5, |_| Ok(stream.time(copy)?.as_secs_f64()))?[0];
        // A copy reads and writes.
        let memory_gbps = 2.0 * COPY_BYTES as f64 / seconds / 1e9;
        Ok(Self { memory_gbps, link_gbps: link::ceilings(device)?[0], is_measured: true, ..USUAL_GPU })
    }
}
