//! The host's side of the GPU backends: the records, their pinning, and the CPU that computes misses.
//!
//! Several GPU executors may share one, or have a part each. They then hold one copy of the weights, and take turns on
//! its threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::pinning::Pinned;
use super::step::StepKernels;
use crate::cpu::pool::{Errand, Pool};
use crate::cpu::{CpuExecutor, Output};
use crate::host_cache::HostCache;
use crate::store::Records;
use crate::{Error, HostStep, Result, Threads};

/// A cache of records from disk, and a layer's index in it.
pub type OnDisk<'a> = Option<(&'a mut HostCache, usize)>;

/// What computes routes on the host.
pub trait CpuSide: Send {
    fn run(&mut self, disk: OnDisk, threads: Threads, records: &Records, step: &HostStep, output: Output)
    -> Result<()>;

    fn executor(&mut self) -> &mut CpuExecutor;
}

impl CpuSide for CpuExecutor {
    fn run(
        &mut self,
        disk: OnDisk,
        threads: Threads,
        records: &Records,
        step: &HostStep,
        output: Output,
    ) -> Result<()> {
        self.run_from(disk, threads, records, step, output)
    }

    fn executor(&mut self) -> &mut CpuExecutor {
        self
    }
}

/// Some of a layer's experts, counted from the first owned one, with their records.
pub type Batch<'a> = [(usize, &'a [u8])];

pub struct Host {
    pub layers: Vec<Arc<Records>>,
    /// Each layer's index among those of the whole.
    pub indices: Vec<usize>,
    whole: Arc<Whole>,
    /// A layer stays pinned while some executor fetches from it.
    pins: Mutex<Vec<Weak<Pinned>>>,
}

/// Whoever needs both locks takes the disk's first.
struct Whole {
    layers: Vec<Arc<Records>>,
    disk: Option<Mutex<HostCache>>,
    cpu: Mutex<Option<Box<dyn CpuSide>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Host {
    pub fn new(layers: Vec<Arc<Records>>, cpu: Option<CpuExecutor>) -> Arc<Self> {
        Self::with_disk(layers, cpu, None)
    }

    /// With `disk`, records are read through it alone.
    pub fn with_disk(layers: Vec<Arc<Records>>, cpu: Option<CpuExecutor>, disk: Option<HostCache>) -> Arc<Self> {
        let indices = (0..layers.len()).collect();
        let (disk, cpu) = (disk.map(Mutex::new), Mutex::new(cpu.map(|cpu| Box::new(cpu) as _)));
        Self::of(Arc::new(Whole { layers, disk, cpu }), indices)
    }

    /// One that has these layers of the whole, which no other part may have.
    pub fn part(&self, indices: Vec<usize>) -> Arc<Self> {
        Self::of(self.whole.clone(), indices)
    }

    fn of(whole: Arc<Whole>, indices: Vec<usize>) -> Arc<Self> {
        let layers = indices.iter().map(|&index| whole.layers[index].clone()).collect();
        Arc::new(Self { layers, pins: Mutex::new(indices.iter().map(|_| Weak::new()).collect()), indices, whole })
    }

    pub fn all_layers(&self) -> &[Arc<Records>] {
        &self.whole.layers
    }

    /// The CPU side, if there is one. It waits for a step that is running there.
    pub fn cpu(&self) -> MutexGuard<'_, Option<Box<dyn CpuSide>>> {
        lock(&self.whole.cpu)
    }

    pub fn is_on_disk(&self) -> bool {
        self.whole.disk.is_some()
    }

    /// The cache in RAM, if it does not hold every expert. It waits for a step that is using it.
    pub fn disk(&self) -> Option<MutexGuard<'_, HostCache>> {
        self.whole.disk.as_ref().map(lock)
    }

    pub fn compute(&self, threads: Threads, layer: usize, step: &HostStep, output: Output) -> Result<()> {
        let mut disk = self.disk();
        let disk = disk.as_deref_mut().map(|disk| (disk, self.indices[layer]));
        self.cpu().as_mut().ok_or_else(no_cpu)?.run(disk, threads, &self.layers[layer], step, output)
    }

    /// Runs work on the CPU side's threads, or on others if there is none.
    pub fn on_threads<T>(&self, others: Option<&mut Pool>, work: impl FnOnce(&mut Pool) -> Result<T>) -> Result<T> {
        match others {
            Some(pool) => work(pool),
            None => work(self.cpu().as_mut().ok_or_else(no_cpu)?.executor().pool()),
        }
    }

    /// Calls `visit` until it has had each of these distinct experts once. Each counts as a use by one of so many
    /// `tokens`. Records from disk come as they arrive, and stay only until it returns.
    pub fn read(
        &self,
        layer: usize,
        experts: &[usize],
        tokens: usize,
        mut visit: impl FnMut(&Batch) -> Result<()>,
    ) -> Result<()> {
        let (records, first) = (&self.layers[layer], self.layers[layer].owned.start);
        let Some(mut disk) = self.disk() else {
            return visit(&Vec::from_iter(experts.iter().map(|&expert| (expert, records.record(first + expert)))));
        };
        let ids: Vec<_> = experts.iter().map(|expert| (first + expert) as i32).collect();
        disk.serve(self.indices[layer], &ids, tokens, |arrived| {
            let present = experts.iter().filter(|&expert| !arrived[first + expert].is_null());
            // SAFETY: the cache holds these records' slots during this call.
            let record =
                |expert: usize| unsafe { std::slice::from_raw_parts(arrived[first + expert], records.layout.bytes) };
            visit(&Vec::from_iter(present.map(|&expert| (expert, record(expert)))))
        })
    }

    /// Gets ready for a step that is expected to route to these experts, until `stop` says so. The errand is run too.
    pub fn prepare(
        &self,
        threads: Threads,
        errand: Option<Weak<dyn Errand>>,
        layer: usize,
        experts: &[usize],
        stop: &(dyn Fn() -> bool + Sync),
    ) {
        if let Some(mut disk) = self.disk() {
            disk.expect(self.indices[layer], experts.iter().copied());
        } else if let Some(cpu) = self.cpu().as_mut() {
            cpu.executor().prepare(threads, errand, &self.layers[layer], experts, stop);
        }
    }

    /// Makes a layer's records readable by this card.
    pub fn pin(&self, layer: usize, kernels: &StepKernels) -> Result<Arc<Pinned>> {
        let mut pins = lock(&self.pins);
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
