//! An instance's GPUs. Each has an executor for its own layers, with its own cache, kernels and counters.

use std::sync::Arc;

use ftgen_core::os::process::forks;
use ftgen_core::output::Output;

use super::cache::usage;
use super::host::Host;
use super::{GpuExecutor, GpuReport};
use crate::setup::Setup;
use crate::{Bundle, Error, Result};

pub struct Cards {
    executors: Vec<GpuExecutor>,
    /// For each layer, its executor and its index there.
    places: Vec<(usize, usize)>,
    /// The executor that was last given a step.
    latest: usize,
    forks: u32,
}

impl Cards {
    /// `host` has all the layers.
    pub fn new(setup: &Setup, bundle: &Bundle, host: &Host) -> Result<Self> {
        let (mut executors, mut places) = (Vec::new(), vec![(0, 0); host.layers.len()]);
        for (card, device) in setup.devices.iter().enumerate() {
            let own: Vec<_> = (0..host.layers.len()).filter(|&layer| setup.card_of(layer) == card).collect();
            if own.is_empty() {
                continue;
            }
            own.iter().enumerate().for_each(|(index, &layer)| places[layer] = (executors.len(), index));
            let mut executor = GpuExecutor::sharing(&host.part(own), device, bundle, &setup.options())?;
            setup.decided.fetch_fraction.map_or(Ok(()), |fraction| executor.start_split(fraction))?;
            executors.push(executor);
        }
        Ok(Self { executors, places, latest: 0, forks: forks() })
    }

    /// In the order of their first layers.
    pub fn all(&mut self) -> Result<&mut [GpuExecutor]> {
        let forked = "the experts were loaded on a GPU before a fork, which its driver does not survive; start the \
                      process with `spawn`, and load them there";
        if self.forks == forks() { Ok(&mut self.executors) } else { Err(Error::Unavailable(forked.into())) }
    }

    /// A layer's executor, and its index there.
    pub fn of(&mut self, layer: usize) -> Result<(&mut GpuExecutor, usize)> {
        let (card, index) = self.places[layer];
        Ok((&mut self.all()?[card], index))
    }

    /// The same for a layer that is about to run. One step is under way at a time, among all the cards.
    pub fn for_step(&mut self, layer: usize) -> Result<(&mut GpuExecutor, usize)> {
        self.latest()?.check_is_finished()?;
        self.latest = self.places[layer].0;
        self.of(layer)
    }

    pub fn latest(&mut self) -> Result<&mut GpuExecutor> {
        let latest = self.latest;
        Ok(&mut self.all()?[latest])
    }

    pub fn host(&mut self) -> Result<Arc<Host>> {
        Ok(self.latest()?.host().clone())
    }

    pub fn reports(&mut self) -> Result<Vec<GpuReport>> {
        self.all()?.iter().map(GpuExecutor::report).collect()
    }

    pub fn save_usage(&mut self, output: Output) -> Result<()> {
        let uses = self.all()?.iter_mut().map(GpuExecutor::uses).collect::<Result<Vec<_>>>()?;
        usage::write(output, self.places.iter().map(|&(card, index)| uses[card][index].clone()).collect())
    }
}

impl Drop for Cards {
    /// Neither the driver nor the executors' threads survive a fork, so a child must not even free them.
    fn drop(&mut self) {
        if self.forks != forks() {
            std::mem::forget(std::mem::take(&mut self.executors));
        }
    }
}
