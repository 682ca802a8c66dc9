//! Runs a layer's experts on the pool.

use std::ptr::null;
use std::sync::Weak;

use ftgen_core::os::registers::SavedRegisters;

use super::batch::{Batch, Filling};
use super::kernels::Kernels;
use super::lanes::{self, Cursor, Lanes};
use super::placement::{MOST_THREADS, Seating};
use super::pool::{Errand, Placement, Pool};
use super::tasks::{HeldTask, Pieces, Sums, Tasks};
use super::tier::Tier;
use crate::bundle::{Family, Problem, Unit};
use crate::host_cache::HostCache;
use crate::memory::HostMemory;
use crate::store::Records;
use crate::{Bundle, Error, HostStep, Options, Precision, Result, Threads};

/// A batch with more is bound by its arithmetic, and long enough to be interrupted.
const LANE_ROUTES: usize = 64;

/// Where a step's results go.
pub enum Output<'a> {
    /// `[tokens, hidden]`: each token's sum over its routes.
    Tokens(&'a mut [f32]),
    /// `[tokens * top_k, hidden]`: each route's weighted row, untouched where the route is skipped. The GPU adds these
    /// to its own, so they follow the written arithmetic as those do.
    Routes(&'a mut [f32]),
}

pub struct CpuExecutor {
    pool: Pool,
    tier: Tier,
    notes: Vec<String>,
    precision: Precision,
    dedup: bool,
    kernels: Vec<Kernels>,
    batch: Batch,
    waiting_rows: Option<HostMemory>,
    held: Box<[HeldTask]>,
    cursors: Box<[Cursor]>,
    /// The addresses of the records that the threads have last read ahead.
    warmed: Vec<usize>,
    uses_tiles: bool,
    expert_reads: u64,
}

impl CpuExecutor {
    /// Loads the bundle's kernels of the best tier that this machine runs, for every layer, and starts the threads.
    pub fn new(bundle: &Bundle, options: &Options) -> Result<Self> {
        let units = |tier: Tier| {
            bundle.units.iter().filter(move |Unit { key, .. }| {
                let is_as_precise = key.problem.precision.basis() == options.precision.basis();
                key.family == Family::Cpu && key.target == tier.name() && is_as_precise
            })
        };
        let wanted = options.isa.as_deref().map(Tier::from_user).transpose()?;
        let (tier, mut notes) = Tier::choose(wanted, |tier| units(tier).next().is_some())?;
        let kernels = units(tier).map(|unit| Kernels::load(unit, options.reproducible)).collect::<Result<Vec<_>>>()?;
        let batch = Batch::new(kernels.iter().map(|kernels| kernels.plan.slot.bytes).fold(1, usize::max))?;
        let placement = Placement::from(options);
        let pool = if options.openmp { Pool::borrow_openmp(&placement) } else { Pool::new(&placement) }?;
        notes.extend_from_slice(&pool.seating().notes);
        let (held, precision, dedup) = (HeldTask::none(MOST_THREADS), options.precision, options.dedup);
        let uses_tiles = tier.features().contains("+amx-tile");
        Ok(Self {
            cursors: (0..MOST_THREADS).map(|_| Cursor::default()).collect(),
            warmed: Vec::new(),
            pool,
            tier,
            notes,
            precision,
            dedup,
            kernels,
            batch,
            waiting_rows: None,
            held,
            uses_tiles,
            expert_reads: 0,
        })
    }

    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// Counting the caller.
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn seating(&self) -> &Seating {
        self.pool.seating()
    }

    pub fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    /// The reason for each fallback.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// How many times an expert's weights have been read.
    pub fn expert_reads(&self) -> u64 {
        self.expert_reads
    }

    /// Runs a batch of any size. Allocates nothing.
    pub fn run(&mut self, records: &Records, step: &HostStep, output: Output) -> Result<()> {
        self.run_on(Threads::default(), records, step, output)
    }

    /// The same on some of the threads, or on an engine's.
    pub fn run_on(&mut self, threads: Threads, records: &Records, step: &HostStep, output: Output) -> Result<()> {
        self.run_from(None, threads, records, step, output)
    }

    /// The same for the layer at an index of a cache, if its records are on disk.
    pub fn run_from(
        &mut self,
        mut cache: Option<(&mut HostCache, usize)>,
        threads: Threads,
        records: &Records,
        step: &HostStep,
        output: Output,
    ) -> Result<()> {
        self.pool.count(threads)?;
        let ((tokens, top_k), hidden) = (step.shape(&records.spec)?, records.spec.hidden);
        let (output, per_route) = match output {
            Output::Tokens(y) => (y, false),
            Output::Routes(rows) => (rows, true),
        };
        let token_values = if per_route { top_k * hidden } else { hidden };
        if output.len() != tokens * token_values {
            let (has, needs) = (output.len(), tokens * token_values);
            return Err(Error::Input(format!("the output has {has} values, and {tokens} tokens need {needs}")));
        }
        let Some(kind) = self.kernels.iter().position(|kernels| kernels.layer == records.spec) else {
            let (problem, tier) = (Problem { layer: records.spec.clone(), precision: self.precision }, self.tier);
            return Err(Error::Bundle(format!("the bundle has no {tier} kernels for {problem}; run `ftgen build`")));
        };
        if step.ids.is_empty() {
            output.fill(0.0);
            return Ok(());
        }

        // Chunks of like size leave no short one, which would read every expert for a few tokens.
        let chunk = tokens.div_ceil(tokens.div_ceil(self.batch.capacity() / top_k));
        let routes = step.ids.chunks(chunk * top_k).zip(step.weights.chunks(chunk * top_k));
        let chunks = step.x.chunks(chunk * hidden).zip(routes).zip(output.chunks_mut(chunk * token_values));
        for ((x, (ids, weights)), output) in chunks {
            let (step, y) = (&HostStep { x, ids, weights }, output.as_mut_ptr());
            let how = Filling { rows: per_route.then_some(y), dedup: self.dedup, exact: per_route };
            let is_owned = |expert: usize| records.owned.contains(&expert);
            if let Some((cache, layer)) = &mut cache {
                // The experts come in any order, so their rows wait to be added in the routes' own.
                let rows = how.rows.map_or_else(|| self.waiting_rows(), Ok)?;
                cache.serve(*layer, ids, x.len() / hidden, |arrived| {
                    let record = |expert: usize| arrived.get(expert).copied().unwrap_or_default();
                    self.batch.fill(&self.kernels[kind], record, step, Filling { rows: Some(rows), ..how });
                    self.run_batch(threads, kind, records, Sums { y, tokens: 0 })
                })?;
                let row = |place: usize| {
                    is_owned(ids[place] as usize).then(|| rows.wrapping_add(place * hidden).cast_const())
                };
                self.batch.fill_with_rows((0..ids.len()).map(|place| row(place).unwrap_or_default()));
            } else {
                let record = |expert| if is_owned(expert) { records.record(expert).as_ptr() } else { null() };
                self.batch.fill(&self.kernels[kind], record, step, how);
            }
            if self.batch.rows.iter().any(|row| !row.is_null()) {
                self.run_batch(
                    threads,
                    kind,
                    records,
                    Sums { y, tokens: if per_route { 0 } else { x.len() / hidden } },
                )?;
            } else if !per_route {
                output.fill(0.0);
            }
        }
        Ok(())
    }

    /// Has each thread read into its cache the rows of these experts that it would compute, until `stop` says so. One of
    /// them first runs the errand.
    pub fn prepare(
        &mut self,
        threads: Threads,
        errand: Option<Weak<dyn Errand>>,
        records: &Records,
        experts: &[usize],
        stop: &(dyn Fn() -> bool + Sync),
    ) {
        errand.into_iter().for_each(|errand| self.pool.delegate(errand));
        let Some(kernels) = self.kernels.iter().find(|kernels| kernels.layer == records.spec) else { return };
        let Ok(count) = self.pool.count(threads) else { return };
        let pieces = Pieces::new(kernels, &records.layout);
        let expected: Vec<_> = experts.iter().map(|&expert| records.record(expert)).collect();
        self.warmed = expected.iter().map(|record| record.as_ptr().addr()).collect();
        // Reading cannot fail. Even with nothing to read, the job wakes the thread that has the errand.
        let _ = self.pool.run_on(threads, |worker| lanes::warm(&pieces, &expected, (worker.index(), count), stop));
    }

    /// Room for the rows of a chunk of any layer.
    fn waiting_rows(&mut self) -> Result<*mut f32> {
        let hidden = self.kernels.iter().map(|kernels| kernels.layer.hidden).fold(0, usize::max);
        let bytes = self.batch.capacity() * hidden * size_of::<f32>();
        let memory = self.waiting_rows.take().map_or_else(|| HostMemory::new(bytes), Ok)?;
        Ok(self.waiting_rows.insert(memory).start().cast())
    }

    fn run_batch(&mut self, threads: Threads, kind: usize, records: &Records, sums: Sums) -> Result<()> {
        self.expert_reads += self.batch.passes.len() as u64;
        let held = &self.held[..self.pool.count(threads)?];
        let tasks = Tasks::new(&self.kernels[kind], &records.layout, &self.batch, held, sums);
        // Lanes have no stage that adds rows up.
        let suits_lanes = sums.tokens == 0 && self.batch.routes.len() <= LANE_ROUTES;
        let lanes = suits_lanes.then(|| Lanes::new(&tasks, &self.warmed, &self.cursors[..held.len()])).flatten();
        self.warmed.clear();
        let outcome = self.pool.run_on(threads, |worker| {
            // SAFETY: the tier was chosen among those that this processor has.
            let _owners = unsafe { SavedRegisters::save(self.uses_tiles) };
            lanes.as_ref().map_or_else(|| tasks.work(worker), |lanes| lanes.work(worker));
        });
        outcome.inspect_err(|_| self.held = HeldTask::none(MOST_THREADS))
    }
}
