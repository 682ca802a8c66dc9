//! Launches the grouped products that serve long batches. `docs/prefill.md` describes them.

mod ahead;
mod split;
mod stream;

pub use ahead::NextLayer;
pub use ftgen_core::abi::prefill::*;
pub use stream::{CpuLayer, Streamed, StreamedLayer, Streamer};

use super::driver::{Buffer, Device, DevicePtr, Function, Launch, Stream};
use crate::bundle::{Family, Problem};
use crate::step::ExpertWork;
use crate::{Bundle, Error, Precision, Result};

/// Kernels index the workspace with 32 bits. As a route takes over 128 bytes, this also bounds a chunk's routes.
pub const MOST_WORKSPACE_BYTES: usize = 2 << 30;
const ALIGNMENT: usize = 256;
/// Each sorting block counts every route, so more of them only share the placing.
const MOST_SORT_BLOCKS: u32 = 32;

/// Device memory that a call may overwrite, aligned to 256 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    pub address: DevicePtr,
    pub bytes: usize,
}

impl From<&Buffer> for Workspace {
    fn from(buffer: &Buffer) -> Self {
        Self { address: buffer.ptr(), bytes: buffer.bytes() }
    }
}

/// What streaming adds to a plain call; see the same members of [`PrefillArguments`].
#[derive(Clone, Copy, Default)]
struct Wave {
    addresses: DevicePtr,
    carried: DevicePtr,
    host_sums: DevicePtr,
    host_rows: DevicePtr,
}

/// One of a layer's grouped products, with the kernels that prepare its input.
pub struct Product {
    plan: PassPlan,
    stage: Function,
    narrow: Option<Function>,
    /// For each tiling, with as many blocks as the card holds at once.
    gemms: Vec<(Function, Launch)>,
}

/// A way to cut the routes into tiles. It serves a batch with up to `most_routes`.
struct Tiling {
    most_routes: usize,
    tile_routes: usize,
    sort: Function,
}

impl Product {
    fn input_rows(&self, arguments: &PrefillArguments) -> usize {
        (arguments.tokens * if self.plan.gathers { 1 } else { arguments.top_k }) as usize
    }
}

/// One problem's prefill kernels on one card. They keep no state between calls.
pub struct PrefillKernels {
    pub strategy: Strategy,
    problem: Problem,
    sort_threads: u32,
    /// Each later one has lower tiles.
    tilings: Vec<Tiling>,
    passes: Vec<Product>,
    combine: Function,
}

impl PrefillKernels {
    pub fn new(device: &Device, bundle: &Bundle, problem: &Problem) -> Result<Self> {
        let (module, plan) = device.load::<PrefillPlan>(bundle, Family::GpuPrefill, problem)?;
        let is_whole = |low: &LowPlan| low.tile_routes > 0 && low.shared_bytes.len() == plan.passes.len();
        if plan.passes.len() < 2 || plan.tile_routes == 0 || plan.sort_threads == 0 || !plan.low.iter().all(is_whole) {
            return Err(Error::Bundle("the prefill kernels' plan is damaged; build the bundle again".into()));
        }
        let gemm = |name: String, shared_bytes| {
            let gemm = module.function(&name)?;
            let blocks = device.info().multiprocessors * gemm.occupancy(plan.gemm_threads, shared_bytes)?.max(1);
            Ok((gemm, Launch::new(blocks, plan.gemm_threads).shared(shared_bytes).dependent(true)))
        };
        let load = |(index, pass): (usize, &PassPlan)| {
            let kernel = |kind| module.function(&format!("{kind}_{}", pass.name));
            let narrow = (plan.operand != Operand::Bf16).then(|| kernel("narrow")).transpose()?;
            let tall = gemm(format!("gemm_{}", pass.name), pass.shared_bytes);
            let low = plan.low.iter().map(|low| gemm(format!("gemm_{}_low", pass.name), low.shared_bytes[index]));
            let gemms = std::iter::once(tall).chain(low).collect::<Result<_>>()?;
            Ok(Product { plan: pass.clone(), stage: kernel("stage")?, narrow, gemms })
        };
        let mut tilings =
            vec![Tiling { most_routes: usize::MAX, tile_routes: plan.tile_routes, sort: module.function("sort")? }];
        if let Some(LowPlan { most_rows, tile_routes, .. }) = plan.low {
            let most_routes = most_rows.saturating_mul(problem.layer.experts);
            tilings.push(Tiling { most_routes, tile_routes, sort: module.function("sort_low")? });
        }
        Ok(Self {
            strategy: plan.strategy,
            problem: problem.clone(),
            sort_threads: plan.sort_threads,
            tilings,
            passes: plan.passes.iter().enumerate().map(load).collect::<Result<_>>()?,
            combine: module.function("combine")?,
        })
    }

    /// Why the products are not in FP8, if that was asked for.
    pub fn fallback(&self) -> Option<String> {
        let format = self.problem.layer.format_name();
        (self.problem.precision == Precision::Fp8 && self.down().narrow.is_none()).then(|| {
            format!(
                "prompts in {format} are multiplied in bf16: FP8 needs weights that it holds exactly, an NVIDIA card of \
                 sm_89, sm_90 or sm_120, and kernels that were built for that card at this precision"
            )
        })
    }

    /// The workspace in which this many tokens run as one chunk.
    pub fn workspace_bytes(&self, tokens: usize, top_k: usize) -> usize {
        self.regions(tokens, top_k).iter().sum()
    }

    /// Runs the layer, in as many equal chunks of tokens as the workspace needs. It neither waits nor allocates.
    ///
    /// # Safety
    ///
    /// The work's addresses and the workspace stay valid, and the workspace unused by others, until the stream is done.
    pub unsafe fn enqueue(&self, stream: &Stream, work: &ExpertWork, workspace: Workspace) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_wave(stream, work, workspace, Wave::default()) }
    }

    pub fn down(&self) -> &Product {
        &self.passes[self.passes.len() - 1]
    }

    /// The index of the lowest tiling that serves a launch.
    fn tiling(&self, arguments: &PrefillArguments) -> usize {
        let routes = arguments.tokens as usize * arguments.top_k as usize;
        self.tilings.iter().rposition(|tiling| routes <= tiling.most_routes).unwrap_or(0)
    }

    /// The sizes of `routes`, `tiles`, `segments`, `claims`, `staged`, `gate`, `hidden` and `rows`.
    fn regions(&self, tokens: usize, top_k: usize) -> [usize; 8] {
        let (layer, routes) = (&self.problem.layer, tokens * top_k);
        let (element, padded) = (2 * self.problem.precision.planes(), self.down().plan.padded_columns);
        // The lowest tiles are counted at any size, so that fewer tokens never need more.
        let tile_routes = self.tilings[self.tilings.len() - 1].tile_routes;
        let padding_tiles = (self.strategy.threshold() as usize).div_ceil(tile_routes);
        let tiles = routes / tile_routes + layer.experts * (1 + padding_tiles);
        let input = |Product { plan, .. }: &Product| plan.padded_columns * if plan.gathers { tokens } else { routes };
        let reading_x = &self.passes[..self.passes.len() - 1];
        [
            routes * size_of::<SortedRoute>(),
            tiles * size_of::<Tile>(),
            4 * (2 * layer.experts + 2),
            4,
            element * reading_x.iter().map(input).max().unwrap_or(0),
            4 * routes * padded * (reading_x.len() - 1),
            element * routes * padded,
            element * routes * layer.hidden,
        ]
        .map(|bytes| bytes.next_multiple_of(ALIGNMENT))
    }

    /// The most tokens, up to `tokens`, that fit the workspace; at least one.
    fn chunk_tokens(&self, tokens: usize, top_k: usize, bytes: usize) -> usize {
        let fits = |tokens| self.workspace_bytes(tokens, top_k) <= bytes.min(MOST_WORKSPACE_BYTES);
        let (mut fitting, mut beyond) = (1, tokens + 1);
        while beyond - fitting > 1 {
            let middle = fitting.midpoint(beyond);
            if fits(middle) {
                fitting = middle;
            } else {
                beyond = middle;
            }
        }
        fitting
    }

    /// For the launches of work that fits the workspace as one chunk.
    pub fn arguments(&self, work: &ExpertWork, workspace: Workspace) -> Result<PrefillArguments> {
        let step = &work.step;
        let (needed, bytes) =
            (self.workspace_bytes(step.tokens, step.top_k), workspace.bytes.min(MOST_WORKSPACE_BYTES));
        if needed > bytes {
            let tokens = step.tokens;
            return Err(Error::Memory(format!(
                "the prefill workspace has {bytes} bytes; {tokens} tokens need {needed}"
            )));
        }
        if work.per_route || work.present.len() > self.problem.layer.experts {
            return Err(Error::Input("the prefill kernels take one layer's experts and give whole tokens".into()));
        }
        let mut next = workspace.address;
        let [routes, tiles, segments, claims, staged, gate, hidden, rows] =
            self.regions(step.tokens, step.top_k).map(|bytes| {
                next += bytes as u64;
                next - bytes as u64
            });
        Ok(PrefillArguments {
            x: step.x.address,
            ids: step.ids.address,
            weights: step.weights.address,
            y: step.y.address,
            fault: work.fault,
            records: work.records,
            routes,
            tiles,
            segments,
            claims,
            staged,
            gate,
            hidden,
            rows,
            top_k_inverse: (1u64 << 32).div_ceil(step.top_k.max(1) as u64),
            tokens: step.tokens as u32,
            top_k: step.top_k as u32,
            x_type: step.x.dtype as u32,
            id_type: step.ids.dtype as u32,
            weight_type: step.weights.dtype as u32,
            y_type: step.y.dtype as u32,
            first_id: work.present.start as u32,
            experts: work.present.len() as u32,
            id_limit: work.id_limit as u32,
            threshold: self.strategy.threshold(),
            ..PrefillArguments::default()
        })
    }

    unsafe fn enqueue_wave(&self, stream: &Stream, work: &ExpertWork, workspace: Workspace, wave: Wave) -> Result<()> {
        let (step, hidden) = (&work.step, self.problem.layer.hidden);
        step.check()?;
        let chunks = step.tokens.div_ceil(self.chunk_tokens(step.tokens, step.top_k, workspace.bytes));
        for chunk in 0..chunks {
            let tokens = step.tokens * chunk / chunks..step.tokens * (chunk + 1) / chunks;
            let from_chunk =
                |array: DevicePtr, row: usize| if array == 0 { 0 } else { array + (tokens.start * row) as u64 };
            let arguments = PrefillArguments {
                addresses: wave.addresses,
                carried: from_chunk(wave.carried, 4 * hidden),
                host_sums: wave.host_sums,
                host_rows: from_chunk(wave.host_rows, 4),
                ..self.arguments(&ExpertWork { step: step.chunk(tokens.clone(), hidden), ..work.clone() }, workspace)?
            };
            // SAFETY: the caller's promise; `arguments` checked that the chunk fits.
            unsafe {
                if step.top_k > 0 {
                    self.launch_sort(stream, &arguments)?;
                    for pass in &self.passes[..self.passes.len() - 1] {
                        self.launch_stage(stream, pass, &arguments)?;
                        self.launch_narrow(stream, pass, &arguments)?;
                        self.launch_gemm(stream, pass, &arguments)?;
                    }
                    self.launch_narrow(stream, self.down(), &arguments)?;
                    self.launch_gemm(stream, self.down(), &arguments)?;
                }
                stream.launch(&self.combine, over_rows(tokens.len(), hidden), &arguments)?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The arguments come from [`Self::arguments`], under the contract of [`Self::enqueue`].
    pub unsafe fn launch_sort(&self, stream: &Stream, arguments: &PrefillArguments) -> Result<()> {
        let blocks = (arguments.tokens * arguments.top_k).div_ceil(self.sort_threads).clamp(1, MOST_SORT_BLOCKS);
        let sort = &self.tilings[self.tiling(arguments)].sort;
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(sort, Launch::new(blocks, self.sort_threads).dependent(true), arguments) }?)
    }

    /// # Safety
    ///
    /// As for [`Self::launch_sort`], which has run.
    pub unsafe fn launch_stage(&self, stream: &Stream, pass: &Product, arguments: &PrefillArguments) -> Result<()> {
        let shape = over_rows(pass.input_rows(arguments), pass.plan.padded_columns);
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(&pass.stage, shape, arguments) }?)
    }

    /// Converts the product's input in place, unless the operand is bf16.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch_sort`]; the input is there as bf16.
    pub unsafe fn launch_narrow(&self, stream: &Stream, pass: &Product, arguments: &PrefillArguments) -> Result<()> {
        let Some(narrow) = &pass.narrow else { return Ok(()) };
        // A warp takes a row.
        let blocks = (pass.input_rows(arguments) as u32).div_ceil(ROW_THREADS / 32);
        // SAFETY: the caller's promise.
        Ok(unsafe { stream.launch(narrow, Launch::new(blocks, ROW_THREADS).dependent(true), arguments) }?)
    }

    /// # Safety
    ///
    /// As for [`Self::launch_sort`]; the product's input is in place.
    pub unsafe fn launch_gemm(&self, stream: &Stream, pass: &Product, arguments: &PrefillArguments) -> Result<()> {
        let (all, (gemm, shape)) = (self.problem.layer.experts as u32, &pass.gemms[self.tiling(arguments)]);
        // The tile list has a segment for each expert's padded part, then one for each expert's other rows.
        let (first, launches, segments) = match self.strategy {
            Strategy::PerExpert => (all, arguments.experts, 1),
            Strategy::PadAndClip(_) => (0, 2, all),
            Strategy::Ragged => (all, 1, all),
        };
        for first_segment in (0..launches).map(|launch| first + launch * segments) {
            let arguments = PrefillArguments { first_segment, end_segment: first_segment + segments, ..*arguments };
            // SAFETY: the caller's promise.
            unsafe { stream.launch(gemm, *shape, &arguments) }?;
        }
        Ok(())
    }
}

/// A thread for each eight columns.
fn over_rows(rows: usize, columns: usize) -> Launch {
    Launch::new(((rows * columns / 8) as u32).div_ceil(ROW_THREADS), ROW_THREADS).dependent(true)
}
