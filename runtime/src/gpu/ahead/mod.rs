//! Looks ahead: while the engine runs its attention, the next layer's likely misses are fetched and warmed.
//!
//! The kernels decide everything, in device memory, so captured graphs follow them. This gives them their arguments.

mod courier;
mod report;

use std::sync::Arc;

pub use courier::{Courier, Rounds};
use ftgen_checkpoint::Router;
use ftgen_core::abi::ahead::{
    EnsureAheadArguments, FetchAheadArguments, ForecastArguments, MOST_GUESSES, MOST_GUESSING_TOKENS, Outlook,
    PrefetchArguments,
};
pub use report::LookAheadReport;

use super::cache::SlotCache;
use super::driver::{Buffer, DevicePtr, Stream};
use super::host::Host;
use super::step::abi::{EnsureArguments, FetchArguments};
use super::step::{AheadKernels, StepKernels, balance_for};
use crate::{DeviceArray, DeviceStep, Result};

/// What the regulation starts from: bytes a nanosecond over the link, and a warm expert's share of a cold one's time.
const LINK_RATE: f32 = 30.0;
const WARM_COST: f32 = 0.35;

pub struct LookAhead {
    kernels: AheadKernels,
    host: Arc<Host>,
    pub courier: Arc<Courier>,
    outlook: Buffer,
    idle: Buffer,
    keys: Buffer,
    layers: Vec<Layer>,
    /// Steps stay as they are without look-ahead until there is something to guess with.
    has_guesses: bool,
    refills: bool,
}

#[derive(Default)]
struct Layer {
    /// Its weights and its biases.
    router: Option<[Buffer; 2]>,
    /// The engine guesses for it, so its router rests.
    is_prefetched: bool,
    is_pinned: bool,
    /// Its kind's first [`super::step::abi::Balance`], or 0 without a CPU.
    balance: DevicePtr,
}

/// A step's place among the layers.
#[derive(Clone, Copy)]
pub struct Ahead<'a> {
    state: &'a LookAhead,
    cache: &'a SlotCache,
    layer: usize,
}

impl LookAhead {
    /// `layers` has, for each layer, whether it is pinned and its balance.
    pub fn new(
        kernels: &StepKernels,
        ahead: &AheadKernels,
        host: &Arc<Host>,
        courier: Arc<Courier>,
        layers: impl Iterator<Item = (bool, DevicePtr)>,
        refills: bool,
    ) -> Result<Self> {
        let device = &kernels.device;
        let start =
            Outlook { link_rate: LINK_RATE, warm_cost: WARM_COST, guessed: 1.0, right: 1.0, ..Outlook::default() };
        Ok(Self {
            kernels: ahead.clone(),
            host: host.clone(),
            courier,
            outlook: device.upload(&[start])?,
            idle: device.zeroed(size_of::<f32>() * host.layers.len())?,
            keys: device.zeroed(size_of::<u32>() * MOST_GUESSING_TOKENS as usize * kernels.plan.most_experts)?,
            layers: layers.map(|(is_pinned, balance)| Layer { is_pinned, balance, ..Layer::default() }).collect(),
            has_guesses: false,
            refills,
        })
    }

    /// A router that the layer has already is written over, since graphs may name its memory.
    pub fn set_router(&mut self, kernels: &StepKernels, layer: usize, router: &Router) -> Result<()> {
        let biases = |expert| {
            [router.bias.get(expert).map_or(0.0, |&bias| bias), *router.selection_bias.get(expert).unwrap_or(&f32::NAN)]
        };
        let biases: Vec<_> = (0..self.host.layers[layer].spec.experts).flat_map(biases).collect();
        match &self.layers[layer].router {
            Some([weights, own]) => weights.write(0, &router.weights).and_then(|()| own.write(0, &biases))?,
            None => {
                let device = &kernels.device;
                self.layers[layer].router = Some([device.upload(&router.weights)?, device.upload(&biases)?]);
            }
        }
        self.has_guesses = true;
        Ok(())
    }

    /// `None` where the layer's step is to run without looking ahead.
    pub fn at<'a>(&'a self, cache: &'a SlotCache, layer: usize) -> Option<Ahead<'a>> {
        (self.has_guesses || self.refills).then_some(Ahead { state: self, cache, layer })
    }

    /// # Safety
    ///
    /// `ids` has so many elements in device memory, and outlives the work.
    pub unsafe fn prefetch(
        &mut self,
        stream: &Stream,
        cache: &SlotCache,
        layer: usize,
        (ids, count): (DeviceArray, usize),
    ) -> Result<()> {
        (self.has_guesses, self.layers[layer].is_prefetched) = (true, true);
        let (next, count) = (self.forecast(cache, layer), count.min(MOST_GUESSES as usize) as u32);
        let arguments = PrefetchArguments { next, ids: ids.address, ids_dtype: ids.dtype as u32, count };
        // SAFETY: the caller vouches for the ids; the other addresses are the executor's own.
        unsafe { self.kernels.prefetch(stream, &arguments) }
    }

    fn forecast(&self, cache: &SlotCache, layer: usize) -> ForecastArguments {
        let (shape, own) = (&cache.layers[layer], &self.layers[layer]);
        let (entries, first_entry) = cache.entries_of(layer);
        ForecastArguments {
            outlook: self.outlook.ptr(),
            receipts: self.courier.receipts.ptr(),
            doorbell: self.courier.mail.ptr(),
            host_forecasts: self.courier.forecasts(),
            idle: self.idle.at(layer * size_of::<f32>()),
            pool: cache.pool_of(layer).state.ptr(),
            entries,
            balance: own.balance,
            layer: layer as u32,
            first_owned: shape.owned.start as u32,
            owned: shape.owned.len() as u32,
            first_entry,
            record_bytes: shape.record_bytes as u32,
            is_on_disk: self.host.is_on_disk().into(),
            spares: if own.is_pinned && cache.pool_of(layer).slots > 0 { self.courier.spares as u32 } else { 0 },
        }
    }
}

/// The launches are safe if the arguments' addresses stay valid until the stream has done the work.
#[allow(clippy::missing_safety_doc)]
impl Ahead<'_> {
    /// The first layer follows the last, in the next token.
    fn next(&self) -> usize {
        (self.layer + 1) % self.state.layers.len()
    }

    /// The router that guesses from this layer's input. Another token's input says little.
    fn router(&self) -> Option<&[Buffer; 2]> {
        let (next, hidden) =
            (&self.state.layers[self.next()], |layer: usize| self.state.host.layers[layer].spec.hidden);
        next.router
            .as_ref()
            .filter(|_| self.next() > 0 && !next.is_prefetched && hidden(self.next()) == hidden(self.layer))
    }

    pub fn outlook(&self) -> DevicePtr {
        self.state.outlook.ptr()
    }

    pub unsafe fn ensure(&self, stream: &Stream, ensure: EnsureArguments, slots: usize) -> Result<()> {
        let (state, next) = (self.state, self.state.forecast(self.cache, self.next()));
        let arguments = EnsureAheadArguments {
            ensure,
            outlook: next.outlook,
            receipts: next.receipts,
            idle: state.idle.ptr(),
            layer: self.layer as u32,
            next_layer: next.layer,
            can_guess: self.router().is_some().into(),
            can_refill: (state.refills && next.spares > 0 && !state.layers[self.next()].is_prefetched).into(),
        };
        // SAFETY: the caller's promise.
        unsafe { state.kernels.ensure(stream, &arguments, slots) }
    }

    pub unsafe fn fetch(&self, stream: &Stream, fetch: FetchArguments, step: &DeviceStep) -> Result<()> {
        let (state, spec) = (self.state, &self.state.host.layers[self.next()].spec);
        let [router, biases] = self.router().map_or([0; 2], |buffers| buffers.each_ref().map(Buffer::ptr));
        let next = state.forecast(self.cache, self.next());
        let arguments = FetchAheadArguments {
            fetch,
            next: ForecastArguments { balance: balance_for(next.balance, step.tokens), ..next },
            spare_slots: state.courier.spare_slots.ptr(),
            x: step.x.address,
            router,
            biases,
            keys: state.keys.ptr(),
            spare_words: (state.courier.spare_bytes() / 16) as u32,
            x_dtype: step.x.dtype as u32,
            tokens: MOST_GUESSING_TOKENS.min(step.tokens as u32),
            hidden: spec.hidden as u32,
            experts: spec.experts as u32,
            top_k: spec.top_k as u32,
            fetching_blocks: state.kernels.plan.fetch_blocks,
        };
        // SAFETY: the caller's promise.
        unsafe { state.kernels.fetch(stream, &arguments) }
    }
}
