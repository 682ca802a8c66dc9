//! A batch as one list of tasks, which threads claim in order:
//!
//! ```text
//! | encode inputs | gate and up: pass 0, pass 1, ... | down: pass 0, pass 1, ... | combine |
//! ```
//!
//! A task needs only a prefix of the list to have ended. An expert's down matrix needs that expert's gate and up, which
//! ended long before, so no thread stands at a barrier while there are weights left to read.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use ftgen_formats::{GRANULE, RecordLayout, TILE_ROWS};

use super::batch::{Batch, Pass};
use super::kernels::{CombineArgs, Entry, ExpertArgs, Kernels};
use super::pool::{Padded, Worker};

/// No task is held.
const IDLE: usize = usize::MAX;
/// A shorter step ends soon anyway, and its tasks are too small for a look at the clock.
const INTERRUPTIBLE_ROUTES: usize = 64;

/// For each thread, the first task that it has claimed and not ended. A plain store publishes it: a shared counter of
/// ended tasks would stall the thread, and its prefetches, for a trip across the chip.
pub struct HeldTask(Padded<AtomicUsize>);

impl HeldTask {
    pub fn none(threads: usize) -> Box<[Self]> {
        (0..threads).map(|_| Self(Padded(AtomicUsize::new(IDLE)))).collect()
    }
}

/// Where the sums over each token's routes go.
#[derive(Clone, Copy)]
pub struct Sums {
    pub y: *mut f32,
    pub tokens: usize,
}

/// The products of an expert, in their order.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    GateUp,
    Down,
}

impl Stage {
    pub const ALL: [Self; 2] = [Self::GateUp, Self::Down];
}

/// How an expert's weights are cut into tasks.
pub struct Pieces {
    /// For each stage, its bytes in the record, and those of one piece.
    stages: [(Range<usize>, usize); 2],
    counts: [usize; 2],
}

impl Pieces {
    pub fn new(kernels: &Kernels, RecordLayout { up, down, .. }: &RecordLayout) -> Self {
        let ups = (0..down.first_tile, GRANULE / TILE_ROWS * up.tile_stride);
        let downs = (down.first_tile..down.block_offset(down.tiles(), 0), kernels.plan.down_tiles * down.tile_stride);
        let counts = [&ups, &downs].map(|(bytes, each)| bytes.len().div_ceil(*each));
        Self { stages: [ups, downs], counts }
    }

    pub fn count(&self, stage: Stage) -> usize {
        self.counts[stage as usize]
    }

    pub fn bytes(&self, stage: Stage, piece: usize) -> Range<usize> {
        let (all, each) = &self.stages[stage as usize];
        all.start + piece * each..all.end.min(all.start + (piece + 1) * each)
    }
}

pub struct Tasks<'a> {
    kernels: &'a Kernels,
    pub pieces: Pieces,
    pub batch: &'a Batch,
    held: &'a [HeldTask],
    sums: Sums,
    /// Tasks for each token.
    sum_pieces: usize,
    /// Where the stages begin, and where the list ends.
    first_up: usize,
    first_down: usize,
    first_sum: usize,
    end: usize,
    claimed: Padded<AtomicUsize>,
}

// SAFETY: `sums.y` is borrowed for the step, and tasks write to disjoint parts of it.
unsafe impl Sync for Tasks<'_> {}

#[derive(Clone, Copy)]
pub enum Task {
    Prepare { input: usize },
    Project { stage: Stage, pass: usize, piece: usize },
    Combine { token: usize, piece: usize },
}

impl<'a> Tasks<'a> {
    pub fn new(
        kernels: &'a Kernels,
        layout: &'a RecordLayout,
        batch: &'a Batch,
        held: &'a [HeldTask],
        sums: Sums,
    ) -> Self {
        let pieces = Pieces::new(kernels, layout);
        let sum_pieces = (held.len() / sums.tokens.max(1)).clamp(1, kernels.layer.hidden / GRANULE);
        let first_up = batch.inputs.len();
        let first_down = first_up + batch.passes.len() * pieces.count(Stage::GateUp);
        let first_sum = first_down + batch.passes.len() * pieces.count(Stage::Down);
        let (end, claimed) = (first_sum + sums.tokens * sum_pieces, Padded::default());
        Self { kernels, pieces, batch, held, sums, sum_pieces, first_up, first_down, first_sum, end, claimed }
    }

    /// Runs tasks until none is left to claim.
    pub fn work(&self, worker: &Worker) {
        let held = &self.held[worker.index()].0.0;
        // Whoever claims after us sees this store, so no task is ever claimed and not accounted for.
        held.store(self.claimed.0.load(Relaxed), Relaxed);
        let (mut claim, mut ended, mut streaming) = (self.claim(0), 0, false);
        while let Some(number) = claim.next() {
            held.store(number, Release);
            if self.batch.routes.len() >= INTERRUPTIBLE_ROUTES {
                worker.leave_if_stopped();
            }
            let task = self.task(number);
            // A task that reads weights prefetches the next one's, so that one is claimed before this one begins.
            let weights = self.weights(task);
            if weights.is_some() && claim.is_empty() && number + self.held.len() < self.first_sum {
                claim = self.claim(number);
            }
            if let Some(next) = weights.filter(|_| !std::mem::replace(&mut streaming, true)) {
                self.begin_stream(next);
            }
            if self.needs(task) > ended {
                worker.wait_until(|| self.first_open() >= self.needs(task));
                ended = self.first_open().max(self.needs(task));
            }
            let next = claim.clone().next().and_then(|next| self.weights(self.task(next)));
            self.run(task, next.or(weights).unwrap_or_default());
            if claim.is_empty() {
                claim = self.claim(number);
            }
        }
        held.store(IDLE, Release);
    }

    /// Every claimed task before this one has ended, and its writes are visible.
    fn first_open(&self) -> usize {
        self.held.iter().map(|held| held.0.0.load(Acquire)).min().unwrap_or(IDLE)
    }

    /// Claims several tasks while many are left, and single ones towards a stage's end. The more routes an expert has,
    /// the more it costs each thread that takes part to fetch their inputs, so the longer the claims.
    fn claim(&self, last: usize) -> Range<usize> {
        let (plan, batch) = (&self.kernels.plan, self.batch);
        let stage_end = [self.first_up, self.first_sum].into_iter().find(|end| last + 1 < *end).unwrap_or(self.end);
        let portion = stage_end.saturating_sub(last) / (plan.portions * self.held.len());
        let most = (plan.claim * batch.routes.len()).checked_div(batch.passes.len()).unwrap_or(plan.claim);
        let count = portion.clamp(1, most);
        let first = self.claimed.0.fetch_add(count, AcqRel);
        first..self.end.min(first + count)
    }

    fn task(&self, number: usize) -> Task {
        let split = |first: usize, pieces: usize| ((number - first) / pieces, (number - first) % pieces);
        if number < self.first_up {
            Task::Prepare { input: number }
        } else if number < self.first_sum {
            let is_up = number < self.first_down;
            let (stage, first) = if is_up { (Stage::GateUp, self.first_up) } else { (Stage::Down, self.first_down) };
            let (pass, piece) = split(first, self.pieces.count(stage));
            Task::Project { stage, pass, piece }
        } else {
            let (token, piece) = split(self.first_sum, self.sum_pieces);
            Task::Combine { token, piece }
        }
    }

    /// How many of the list's tasks must have ended before this one begins.
    fn needs(&self, task: Task) -> usize {
        match task {
            Task::Prepare { .. } => 0,
            Task::Project { stage: Stage::GateUp, .. } => self.first_up,
            Task::Project { pass, .. } => self.first_up + (pass + 1) * self.pieces.count(Stage::GateUp),
            Task::Combine { .. } => self.first_sum,
        }
    }

    /// Prefetches the first weights of a task that follows no other's.
    pub fn begin_stream(&self, weights: *const u8) {
        self.call(self.kernels.prefetch, &self.batch.passes[0], 0, 0, weights);
    }

    /// The first weights that a task reads.
    fn weights(&self, task: Task) -> Option<*const u8> {
        let Task::Project { stage, pass, piece } = task else { return None };
        Some(self.piece(stage, pass, piece).as_ptr())
    }

    pub fn piece(&self, stage: Stage, pass: usize, piece: usize) -> &[u8] {
        let bytes = self.pieces.bytes(stage, piece);
        // SAFETY: a piece lies within its record, which the step has borrowed.
        unsafe { std::slice::from_raw_parts(self.batch.passes[pass].record.add(bytes.start), bytes.len()) }
    }

    /// `next` is where this thread will read after it. What the task needs must have ended.
    pub fn run(&self, task: Task, next: *const u8) {
        let (passes, path) = (&self.batch.passes, |pass: &Pass| &self.kernels.paths[pass.path]);
        match task {
            Task::Prepare { input } => {
                let (pass, route) = self.batch.inputs[input];
                self.call(path(&passes[pass]).prepare, &passes[pass], route - passes[pass].routes.start, 0, next);
            }
            Task::Project { stage, pass, piece } => {
                let path = path(&passes[pass]);
                self.call(if stage == Stage::GateUp { path.gate_up } else { path.down }, &passes[pass], 0, piece, next);
            }
            Task::Combine { token, piece } => self.combine(token, piece),
        }
    }

    fn call(&self, entry: Entry<ExpertArgs>, pass: &Pass, skipped: usize, piece: usize, next: *const u8) {
        let routes = &self.batch.routes[pass.routes.clone()];
        let args =
            ExpertArgs { record: pass.record, piece, next, routes: routes[skipped..].as_ptr(), count: routes.len() };
        // SAFETY: the kernels are this layer's, the routes point into memory that the step has borrowed, the tasks
        // whose results this one reads have ended, and no other writes this piece of these routes.
        unsafe { entry(&args) }
    }

    fn combine(&self, token: usize, piece: usize) {
        let (hidden, top_k) = (self.kernels.layer.hidden, self.batch.rows.len() / self.sums.tokens);
        let [first, end] = [piece, piece + 1].map(|piece| piece * (hidden / GRANULE) / self.sum_pieces);
        let (rows, y) = (self.batch.rows[token * top_k..].as_ptr(), self.sums.y.wrapping_add(token * hidden));
        // SAFETY: every row has been written, and no other task writes this range of the token.
        unsafe { (self.kernels.combine)(&CombineArgs { rows, top_k, first, granules: end - first, y }) }
    }
}
