//! Loads and launches ensure, fetch, publish and combine.

mod ahead;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use abi::{CombineArguments, EnsureArguments, FetchArguments, PackArguments, PublishArguments, StepPlan};
pub use ahead::AheadKernels;
use ftgen_core::abi::ahead::{CombineAheadArguments, Outlook};
pub use ftgen_core::abi::step as abi;

use super::driver::{Buffer, Device, DevicePtr, Function, Launch, Plain, Stream};
use crate::bundle::{Family, Problem};
use crate::{Bundle, DeviceStep, Error, Result};

/// The kernels of one unit, and the word in which kernels leave a fault for the host.
///
/// The launches are safe if the arguments' addresses stay valid until the stream has done the work.
#[derive(Clone)]
pub struct StepKernels {
    pub device: Device,
    pub plan: StepPlan,
    ensure: Function,
    fetch: Function,
    publish: Function,
    combine: Function,
    /// The first bundles lack these.
    combine_single: Option<Function>,
    pack_routes: Option<Function>,
    pub ahead: Option<AheadKernels>,
    fault: Arc<Buffer>,
}

/// An expert costs the CPU more the more tokens it serves, so one token, a draft window and larger batches each have
/// an [`abi::Balance`] of their own.
pub const BATCH_CLASSES: usize = 3;

/// The balance for so many tokens, among those that begin at `first`. 0 stays 0.
pub fn balance_for(first: DevicePtr, tokens: usize) -> DevicePtr {
    let class = match tokens {
        ..=1 => 0,
        2..=8 => 1,
        _ => 2,
    };
    if first == 0 { 0 } else { first + (class * size_of::<abi::Balance>()) as DevicePtr }
}

/// Where combine finds each route's row.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub hidden: usize,
    /// An i32 per route: an expert if the row is the CPU's, [`abi::FROM_GPU`], or -1 if there is none.
    pub sources: DevicePtr,
    /// f32 `[routes, hidden]`; 0 if `y` holds their sum already.
    pub gpu_rows: DevicePtr,
    /// The [`abi::Balance`] that learns from the step, or 0.
    pub balance: DevicePtr,
    /// The [`Outlook`] of a step that looks ahead, or 0.
    pub outlook: DevicePtr,
    /// A word that makes the whole output NaN if it is set, or 0.
    pub spoiled: DevicePtr,
    /// The step is one token with a handshake, and `y` has the sum of `gpu_rows` too.
    pub is_summed: bool,
}

#[allow(clippy::missing_safety_doc)]
impl StepKernels {
    /// They serve any layer that has no more experts than the problem's.
    pub fn new(device: &Device, bundle: &Bundle, problem: &Problem) -> Result<Self> {
        let (module, plan) = device.load::<StepPlan>(bundle, Family::GpuStep, problem)?;
        Ok(Self {
            device: device.clone(),
            ahead: AheadKernels::find(device, &module, &plan),
            plan,
            ensure: module.function("ensure")?,
            fetch: module.function("fetch")?,
            publish: module.function("publish")?,
            combine: module.function("combine")?,
            combine_single: module.function("combine_single").ok(),
            pack_routes: module.function("pack_routes").ok(),
            fault: Arc::new(device.pinned(4)?),
        })
    }

    /// The same kernels with a fault word of their own, for trials that may fail.
    pub fn apart(&self) -> Result<Self> {
        Ok(Self { fault: Arc::new(self.device.pinned(4)?), ..self.clone() })
    }

    /// Whether this bundle's kernels know [`Parts::is_summed`].
    pub fn takes_sums(&self) -> bool {
        self.combine_single.is_some()
    }

    pub fn fault_word(&self) -> DevicePtr {
        self.fault.ptr()
    }

    /// Returns, once, the fault that a kernel has met since the last call.
    pub fn take_fault(&self) -> Result<()> {
        match self.fault.word(0).swap(0, Ordering::Relaxed) {
            0 => Ok(()),
            abi::FAULT_BAD_ID => Err(Error::Input(
                "an expert id on the GPU was out of range, and its route was left out; only -1 skips a route".into(),
            )),
            abi::FAULT_RESIZED => Err(Error::Input(
                "a graph from before the cache was resized has been replayed; capture it again".into(),
            )),
            _ => Err(Error::Worker("the GPU got no answer from the CPU, and the step's output is NaN".into())),
        }
    }

    pub unsafe fn ensure(&self, stream: &Stream, arguments: &EnsureArguments, slots: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.ensure, ensure_shape(&self.plan, arguments, slots), arguments) }?)
    }

    pub unsafe fn fetch(&self, stream: &Stream, arguments: &FetchArguments) -> Result<()> {
        let shape = Launch::new(self.plan.fetch_blocks, self.plan.fetch_threads).dependent(true);
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.fetch, shape, arguments) }?)
    }

    pub unsafe fn publish(&self, stream: &Stream, arguments: &PublishArguments) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&self.publish, one_block(&self.plan, published_quads(arguments)), arguments) }?)
    }

    pub unsafe fn pack_routes(&self, stream: &Stream, arguments: &PackArguments) -> Result<()> {
        let too_old =
            || Error::Bundle("this bundle takes only contiguous ids and weights; run `ftgen build` again".into());
        let shape = Launch::new(arguments.routes.div_ceil(abi::PACK_THREADS), abi::PACK_THREADS);
        // SAFETY: the caller vouches for the addresses.
        Ok(unsafe { stream.launch(self.pack_routes.as_ref().ok_or_else(too_old)?, shape, arguments) }?)
    }

    /// `cpu` has the members that name the handshake, if the step has one.
    pub unsafe fn combine(
        &self,
        stream: &Stream,
        step: &DeviceStep,
        parts: &Parts,
        cpu: CombineArguments,
    ) -> Result<()> {
        let arguments = CombineArguments {
            gpu_rows: parts.gpu_rows,
            sources: parts.sources,
            y: step.y.address,
            balance: parts.balance,
            spoiled: parts.spoiled,
            y_dtype: step.y.dtype as u32,
            tokens: step.tokens as u32,
            top_k: step.top_k as u32,
            hidden: parts.hidden as u32,
            ..cpu
        };
        // SAFETY: the caller vouches for the addresses.
        unsafe { self.launch_combine(stream, arguments, parts) }
    }

    pub(super) unsafe fn launch_combine(
        &self,
        stream: &Stream,
        arguments: CombineArguments,
        parts: &Parts,
    ) -> Result<()> {
        let arguments = CombineArguments { fault: self.fault_word(), ..arguments };
        let blocks = abi::combine_blocks(arguments.tokens as usize * arguments.hidden as usize) as u32;
        // An early start is only possible right behind another kernel.
        let follows_kernel = arguments.channel == 0 || arguments.spin_ns != 0;
        let shape = Launch::new(blocks, abi::COMBINE_THREADS + 32).dependent(follows_kernel);
        let with_outlook = CombineAheadArguments { combine: arguments, outlook: parts.outlook };
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.combine_single, &self.ahead) {
                (Some(single), _) if parts.is_summed => Ok(stream.launch(single, shape, &with_outlook)?),
                (_, Some(ahead)) if parts.outlook != 0 => ahead.combine(stream, shape, &with_outlook),
                _ => Ok(stream.launch(&self.combine, shape, &arguments)?),
            }
        }
    }
}

/// `items` is the longest of the block's loops: fewer threads make for cheaper barriers.
fn one_block(plan: &StepPlan, items: u32) -> Launch {
    Launch::new(1, items.next_power_of_two().clamp(64, plan.ensure_threads)).dependent(true)
}

fn ensure_shape(plan: &StepPlan, arguments: &EnsureArguments, slots: usize) -> Launch {
    let items = [arguments.routes, arguments.owned, slots as u32 / 4, published_quads(&arguments.publish)];
    one_block(plan, items.into_iter().fold(0, u32::max))
}

fn published_quads(arguments: &PublishArguments) -> u32 {
    arguments.tokens * (arguments.hidden / 4)
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: its members are numbers, with the widest first or in pairs, so that there is no padding.
        unsafe impl Plain for $name {}
    )*};
}
plain!(abi::Entry, abi::Slot, abi::PoolState, abi::Stats, abi::Balance, Outlook);
