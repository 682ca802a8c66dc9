//! Launches the GPU's expert kernels for few tokens. They are exact in the sense of `docs/arithmetic.md`, and take a
//! batch of any size in chunks.

pub use ftgen_core::abi::decode::*;
use ftgen_core::target::MatrixUnit;
use ftgen_formats::{BLOCK, Codes, GRANULE, LayerSpec, limits};

use super::driver::{Buffer, Device, DeviceInfo, Function, Launch, Stream};
use crate::bundle::{Family, Problem};
use crate::step::{DeviceStep, ExpertWork};
use crate::{Bundle, DeviceArray, Result};

const WARP: usize = 32;

/// Asks for so much shared memory that no multiprocessor takes more than its share of the blocks. A kernel that starts
/// while another ends is otherwise packed into those that come free first, and leaves the rest idle.
fn spread(shape: Shape, copies: usize, card: &DeviceInfo) -> Shape {
    let share = (shape.blocks * copies as u32).div_ceil(card.multiprocessors);
    // With a share of one, there would be no room for the other kernel.
    let least = if share > 1 && card.target.row().overlaps_launches { card.shared_bytes / (share + 1) } else { 0 };
    Shape { shared_bytes: shape.shared_bytes.max(least), ..shape }
}

/// The kernels of one problem, with their scratch memory. Steps that share it must be ordered, as on one stream.
pub struct DecodeKernels {
    plan: DecodePlan,
    hidden_size: usize,
    /// The most tokens and routes in a chunk.
    chunk_tokens: usize,
    chunk_routes: usize,
    single_up: Function,
    single_down: Function,
    dedup: Function,
    up: [Function; 2],
    down: [Function; 2],
    sum: Function,
    groups: Buffer,
    inputs: Buffer,
    hidden: Buffer,
    rows: Buffer,
}

impl DecodeKernels {
    /// `max_tokens` only sizes the chunks.
    pub fn new(device: &Device, bundle: &Bundle, problem: &Problem, max_tokens: usize) -> Result<Self> {
        let (module, plan) = device.load::<DecodePlan>(bundle, Family::GpuDecode, problem)?;
        let layer = &problem.layer;
        let chunk_tokens = max_tokens.clamp(1, MOST_ROUTES);
        let chunk_routes = (chunk_tokens * layer.top_k).clamp(limits::TOP_K, MOST_ROUTES);
        let inputs = if plan.input_per_route { chunk_routes } else { chunk_tokens };
        Ok(Self {
            hidden_size: layer.hidden,
            chunk_tokens,
            chunk_routes,
            single_up: module.function("gate_up_single")?,
            single_down: module.function("down_single")?,
            dedup: module.function("dedup")?,
            up: [module.function("gate_up")?, module.function("gate_up_wide")?],
            down: [module.function("down")?, module.function("down_wide")?],
            sum: module.function("sum_routes")?,
            groups: device.zeroed(chunk_routes * GROUP_WORDS * size_of::<u32>())?,
            inputs: device.zeroed(inputs * plan.input_bytes)?,
            hidden: device.zeroed(chunk_routes * plan.hidden_bytes)?,
            rows: device.allocate(chunk_routes * layer.hidden * size_of::<f32>())?,
            plan,
        })
    }

    /// Puts the work on the stream. It allocates nothing and never waits, so it can be captured.
    ///
    /// # Safety
    ///
    /// The work's addresses hold what it says they do, and they and `self` outlive the stream's use of them.
    pub unsafe fn enqueue(&self, stream: &Stream, work: &ExpertWork) -> Result<()> {
        let step = &work.step;
        step.check()?;
        let chunk = self.chunk_tokens.min(self.chunk_routes / step.top_k.max(1));
        for first in (0..step.tokens).step_by(chunk) {
            let mut part = step.chunk(first..step.tokens.min(first + chunk), self.hidden_size);
            if work.per_route {
                part.y = step.y.skip(first * step.top_k * self.hidden_size);
            }
            // SAFETY: the chunk lies within the caller's arrays, and fits the scratch memory.
            unsafe { self.enqueue_chunk(stream, work, &part, part.y) }?;
        }
        Ok(())
    }

    /// For one token whose work is per route: also writes the sum of its rows. The first bundles' kernels leave that out.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`]; the step has been checked, and `sum` has room for a token.
    pub unsafe fn enqueue_with_sum(&self, stream: &Stream, work: &ExpertWork, sum: DeviceArray) -> Result<()> {
        // SAFETY: the caller's promise; one token is one chunk.
        unsafe { self.enqueue_chunk(stream, work, &work.step, sum) }
    }

    unsafe fn enqueue_chunk(
        &self,
        stream: &Stream,
        work: &ExpertWork,
        step: &DeviceStep,
        sum: DeviceArray,
    ) -> Result<()> {
        let (plan, routes) = (&self.plan, step.tokens * step.top_k);
        let single = step.tokens <= plan.single_tokens.max(1) && routes > 0;
        let wide = usize::from(routes > plan.narrow_routes);
        let grouping = &plan.groupings[wide];
        let arguments = self.arguments(work, step, sum, single, grouping.tokens);
        let launch = |function, shape: Shape, [y, z]: [usize; 2]| {
            let launch = Launch::grid([shape.blocks, y as u32, z as u32], shape.threads)
                .shared(shape.shared_bytes)
                .dependent(true);
            // SAFETY: the caller's promise.
            unsafe { stream.launch(function, launch, &arguments) }
        };
        if single {
            let card = stream.device().info();
            launch(&self.single_up, spread(plan.single_up, routes, card), [step.top_k, step.tokens])?;
            return Ok(launch(&self.single_down, spread(plan.single_down, step.tokens, card), [step.tokens, 1])?);
        }

        let threads = routes.max(8 * WARP).next_multiple_of(2 * WARP);
        let warps = self.hidden_size.div_ceil(BLOCK) * if plan.input_per_route { routes } else { step.tokens };
        let blocks = 1 + warps.div_ceil(threads / WARP);
        launch(&self.dedup, Shape { blocks: blocks as u32, threads: threads as u32, shared_bytes: 0 }, [1, 1])?;
        // Each expert has at most one group that is not full.
        let experts = work.present.len().min(routes);
        let groups = experts + (routes - experts) / grouping.tokens;
        launch(&self.up[wide], grouping.up, [groups, 1])?;
        launch(&self.down[wide], grouping.down, [groups, 1])?;
        if !work.per_route {
            let blocks = (self.hidden_size as u32).div_ceil(4 * SUM_THREADS);
            launch(&self.sum, Shape { blocks, threads: SUM_THREADS, shared_bytes: 0 }, [step.tokens, 1])?;
        }
        Ok(())
    }

    fn arguments(
        &self,
        work: &ExpertWork,
        step: &DeviceStep,
        sum: DeviceArray,
        single: bool,
        group: usize,
    ) -> DecodeArguments {
        let id = |id: usize| id.min(work.id_limit).min(i32::MAX as usize) as i32;
        let rows = match (work.per_route, single) {
            (true, _) => step.y.address,
            (false, true) => 0,
            (false, false) => self.rows.ptr(),
        };
        DecodeArguments {
            x: step.x.address,
            ids: step.ids.address,
            weights: step.weights.address,
            y: sum.address,
            records: work.records,
            fault: work.fault,
            groups: self.groups.ptr(),
            inputs: self.inputs.ptr(),
            hidden: self.hidden.ptr(),
            rows,
            tokens: step.tokens as u32,
            top_k: step.top_k as u32,
            group_log2: group.ilog2(),
            first_present: id(work.present.start),
            end_present: id(work.present.end),
            id_limit: id(work.id_limit),
            x_type: step.x.dtype as u32,
            ids_type: step.ids.dtype as u32,
            weights_type: step.weights.dtype as u32,
            y_type: sum.dtype as u32,
        }
    }
}

/// The largest batch on which these kernels usually beat the grouped products, if that is known and may replace the
/// `given` limit. Up to that one, all but float formats are promised the CPU's bits, so their limit only rises.
pub fn usual_decode_tokens(layer: &LayerSpec, device: &Device, given: usize) -> Option<usize> {
    /// A draft, which is too short to pay for sorting.
    const FEWEST: usize = 8;
    // These kernels' time grows with an expert's routes, and the products' with the cost of expanding its weights.
    let format = &layer.up.format;
    let routes = match format.codes {
        Codes::Float(_) => 3 * layer.experts / 2,
        Codes::Codebook(_) => 4 * layer.experts,
        codes if codes.words() >= 4 && format.fields.iter().any(|field| field.period < GRANULE) => 2 * layer.experts,
        _ => 3 * layer.experts,
    };
    // A second chunk would read the experts again.
    let tokens = (routes.min(MOST_ROUTES) / layer.top_k).max(FEWEST);
    let is_float = layer.matrices().all(|(_, matrix)| matrix.format.is_float());
    let is_allowed = if is_float { tokens < given } else { tokens > given };
    (is_allowed && device.info().target.row().matrix_unit >= MatrixUnit::Warp).then_some(tokens)
}
