//! The host's side of the GPU backends: the records, their pinning, and the CPU that computes misses.
//!
//! Several GPU executors may share one. They then hold one copy of the weights, and take turns on its threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::pinning::Pinned;
use super::step::StepKernels;
use crate::cpu::pool::Errand;
use crate::cpu::{CpuExecutor, Output};
use crate::store::Records;
use crate::{Error, HostStep, Result};

/// What computes routes on the host.
pub trait CpuSide: Send {
    fn run(&mut self, records: &Records, step: &HostStep, output: Output) -> Result<()>;

    /// As [`CpuExecutor::prepare`].
    fn prepare(
        &mut self,
        errand: Option<Weak<dyn Errand>>,
        records: &Records,
        experts: &[usize],
        stop: &(dyn Fn() -> bool + Sync),
    );

    /// The logical CPUs that its own threads leave to the one that calls it.
    fn callers_seat(&self) -> Vec<usize>;
}

impl CpuSide for CpuExecutor {
    fn run(&mut self, records: &Records, step: &HostStep, output: Output) -> Result<()> {
        CpuExecutor::run(self, records, step, output)
    }

    fn prepare(
        &mut self,
        errand: Option<Weak<dyn Errand>>,
        records: &Records,
        experts: &[usize],
        stop: &(dyn Fn() -> bool + Sync),
    ) {
        CpuExecutor::prepare(self, errand, records, experts, stop);
    }

    fn callers_seat(&self) -> Vec<usize> {
        self.seating().cpus[0].clone()
    }
}

pub struct Host {
    pub layers: Vec<Arc<Records>>,
    cpu: Mutex<Option<Box<dyn CpuSide>>>,
    /// A layer stays pinned while some executor fetches from it.
    pins: Mutex<Vec<Weak<Pinned>>>,
}

impl Host {
    pub fn new(layers: Vec<Arc<Records>>, cpu: Option<CpuExecutor>) -> Arc<Self> {
        let pins = Mutex::new(layers.iter().map(|_| Weak::new()).collect());
        Arc::new(Self { layers, cpu: Mutex::new(cpu.map(|cpu| Box::new(cpu) as _)), pins })
    }

    /// The CPU side, if there is one. It waits for a step that is running there.
    pub fn cpu(&self) -> MutexGuard<'_, Option<Box<dyn CpuSide>>> {
        self.cpu.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn compute(&self, layer: usize, step: &HostStep, output: Output) -> Result<()> {
        self.cpu().as_mut().ok_or_else(no_cpu)?.run(&self.layers[layer], step, output)
    }

    /// Makes a layer's records readable by this card.
    pub fn pin(&self, layer: usize, kernels: &StepKernels) -> Result<Arc<Pinned>> {
        let mut pins = self.pins.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pinned) = pins[layer].upgrade() {
            pinned.prove(kernels)?;
            return Ok(pinned);
        }
        let pinned = Arc::new(Pinned::new(kernels, &self.layers[layer])?);
        pins[layer] = Arc::downgrade(&pinned);
        Ok(pinned)
    }
}

pub(super) fn no_cpu() -> Error {
    Error::Input("the hybrid backend needs CPU kernels".into())
}
