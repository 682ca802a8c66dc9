//! The CPU's part in a hybrid step: it computes the misses that are not fetched.

use std::sync::Arc;

use ftgen_core::os::threads::{bind_thread, step_off};

use crate::cpu::Output;
use crate::gpu::ahead::Courier;
use crate::gpu::cache::Fetch;
use crate::gpu::driver::{Buffer, DevicePtr, Stream};
use crate::gpu::handshake::{Capacity, Handshake, Request};
use crate::gpu::host::Host;
use crate::gpu::step::abi::Balance;
use crate::gpu::step::{BATCH_CLASSES, StepKernels};
use crate::{Options, Result, Threads, Wait};

/// Guesses that the split starts from: both sides' rates together in bytes per ns, the link's share of that,
/// and what either side takes beyond its bytes.
const JOINT_RATE: f64 = 100.0;
const LINK_SHARE: f64 = 0.35;
const FIXED_NS: f32 = 9000.0;
/// With experts on disk, the two sides take turns on it, so the link only gets enough to keep the cache current.
const DISK_FRACTION: f32 = 0.2;

pub struct Sharing {
    pub handshake: Handshake,
    host: Arc<Host>,
    /// The CPUs to which the computing threads are pinned.
    seats: Vec<usize>,
    /// The user's share of the misses for the link.
    fraction: Option<f32>,
    /// A [`Balance`] for each kind of layer and class of batch, and each layer's kind.
    balances: Buffer,
    kinds: Vec<usize>,
}

impl Sharing {
    pub fn new(
        kernels: &StepKernels,
        host: &Arc<Host>,
        kinds: &[usize],
        wait: Wait,
        options: &Options,
    ) -> Result<Self> {
        let specs = || host.layers.iter().map(|layer| &layer.spec);
        let (capacity, hidden) = (Capacity::of(specs(), options.max_decode_tokens), specs().map(|spec| spec.hidden));
        let seating = host.cpu().as_mut().map(|cpu| cpu.executor().seating().cpus.clone()).unwrap_or_default();
        let (served, mut seat) = (host.clone(), seating.first().cloned());
        let compute = move |Request { layer, step, rows }: Request| {
            if let Some(cpus) = seat.take() {
                bind_thread(&cpus);
            }
            served.compute(Threads::default(), layer, &step, Output::Routes(rows))
        };
        let sharing = Self {
            handshake: Handshake::for_rows(kernels, capacity, hidden.collect(), wait, options.deadline(), compute)?,
            host: host.clone(),
            seats: seating.into_iter().filter(|cpus| cpus.len() == 1).flatten().collect(),
            fraction: options.fetch_fraction.or(host.is_on_disk().then_some(DISK_FRACTION)),
            balances: kernels.device.zeroed(kinds.len() * size_of::<[Balance; BATCH_CLASSES]>())?,
            kinds: kinds.to_vec(),
        };
        sharing.start_from(LINK_SHARE)?;
        Ok(sharing)
    }

    /// For the engine's thread, which will spin while it waits for the GPU. If it has woken on a computing thread's
    /// CPU, Linux takes up to 50 ms to move it to a free one, and each step waits for that thread meanwhile.
    pub fn make_way(&self) {
        step_off(&self.seats);
    }

    /// From now on our threads sleep, and [`Self::take_turn`] must follow each publish. No step is running.
    pub fn leave_to_caller(&mut self) {
        self.handshake.leave_to_caller();
        self.seats.clear();
    }

    /// Does the CPU's part of the step that has just been enqueued, on the caller's threads. Until the GPU comes to that
    /// step, they see to the forecast that the `courier` has or gets for it.
    ///
    /// # Safety
    ///
    /// As for [`Handshake::answer`].
    pub unsafe fn take_turn(
        &self,
        stream: &Stream,
        layer: usize,
        threads: Threads,
        courier: Option<&Arc<Courier>>,
    ) -> Result<()> {
        let is_called = || self.handshake.is_called();
        let meanwhile = || courier.into_iter().for_each(|courier| courier.prepare_for(layer, threads, &is_called));
        let compute =
            |Request { layer, step, rows }: Request| self.host.compute(threads, layer, &step, Output::Routes(rows));
        // SAFETY: the caller's promise.
        unsafe { self.handshake.answer(stream, meanwhile, compute) }
    }

    /// Starts the self-tuning split anew, from a share of the misses for the link.
    pub fn start_from(&self, link_share: f64) -> Result<()> {
        let link_share = if link_share.is_nan() { LINK_SHARE } else { link_share.clamp(0.05, 0.95) };
        let mut models = vec![[Balance::default(); BATCH_CLASSES]; self.kinds.len()];
        for (records, &kind) in self.host.layers.iter().zip(&self.kinds) {
            let each = |share: f64| (records.layout.bytes as f64 / (JOINT_RATE * share)) as f32;
            let (link_each, cpu_each) = (each(link_share), each(1.0 - link_share));
            models[kind] =
                [Balance { link_each, cpu_each, cpu_fixed: FIXED_NS, gpu_fixed: FIXED_NS, ..Balance::default() };
                    BATCH_CLASSES];
        }
        Ok(self.balances.write(0, models.as_flattened())?)
    }

    /// How many of a layer's misses to fetch, and the first of the balances that pick a count within that, or 0.
    pub fn split(&self, layer: usize) -> (Fetch, DevicePtr) {
        match self.fraction {
            Some(fraction) => (Fetch::Fraction(fraction), 0),
            None => (Fetch::ALL, self.balance(layer)),
        }
    }

    pub fn balance(&self, layer: usize) -> DevicePtr {
        self.balances.at(self.kinds[layer] * size_of::<[Balance; BATCH_CLASSES]>())
    }
}
