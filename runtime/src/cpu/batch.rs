//! Groups a batch's routes by expert, and gives each its scratch memory.

use std::ops::Range;
use std::ptr::null;

use ftgen_formats::limits;

use super::kernels::{Kernels, ROUTE_PADDING, Route};
use crate::memory::HostMemory;
use crate::{HostStep, Result};

/// Longer batches run in chunks. Scratch memory is only touched as far as batches reach.
const MOST_ROUTES: usize = 16_384;
const SCRATCH_BYTES: usize = 256 << 20;
const NO_ROUTE: usize = usize::MAX;

/// One read of an expert, for some of its routes.
pub struct Pass {
    pub record: *const u8,
    /// A place in [`Kernels::paths`].
    pub path: usize,
    pub routes: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Filling {
    /// Where the weighted rows go, in the step's order. Without it, they go to scratch memory.
    pub rows: Option<*mut f32>,
    /// Whether an expert is read once for all its routes.
    pub dedup: bool,
    /// Whether only the paths with the written arithmetic may run.
    pub exact: bool,
}

/// Every vector has its full capacity from the start, so that a step allocates nothing.
pub struct Batch {
    /// The routes that are not skipped, grouped by expert.
    pub routes: Vec<Route>,
    pub passes: Vec<Pass>,
    /// The inputs to encode, each as a pass and one of its routes.
    pub inputs: Vec<(usize, usize)>,
    /// Each route's output in the step's own order; null where it is skipped.
    pub rows: Vec<*const f32>,
    /// The batch's distinct experts.
    experts: Vec<usize>,
    /// By expert: how many routes it has, then where its next one goes. All zero between steps.
    cursors: Vec<usize>,
    /// For each of `routes`, its place in the step.
    order: Vec<usize>,
    /// By token: the route whose encoded input the others share.
    encoded: Vec<usize>,
    scratch: HostMemory,
    capacity: usize,
}

// SAFETY: the pointers are followed only during a step, while what they point into is borrowed.
unsafe impl Send for Batch {}
// SAFETY: as above; the step's tasks write to disjoint places.
unsafe impl Sync for Batch {}

impl Batch {
    pub fn new(slot_bytes: usize) -> Result<Self> {
        let capacity = (SCRATCH_BYTES / slot_bytes).clamp(limits::TOP_K, MOST_ROUTES);
        Ok(Self {
            routes: Vec::with_capacity(capacity),
            passes: Vec::with_capacity(capacity),
            inputs: Vec::with_capacity(capacity),
            rows: Vec::with_capacity(capacity),
            experts: Vec::with_capacity(limits::EXPERTS),
            cursors: vec![0; limits::EXPERTS],
            order: Vec::with_capacity(capacity),
            encoded: Vec::with_capacity(capacity),
            scratch: HostMemory::new((capacity + ROUTE_PADDING) * slot_bytes)?,
            capacity,
        })
    }

    /// The most routes in a batch.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes a checked step of at least one route, without the routes whose expert has a null `record`.
    pub fn fill(&mut self, kernels: &Kernels, record: impl Fn(usize) -> *const u8, step: &HostStep, how: Filling) {
        self.sort(step.ids, |expert| !record(expert).is_null());
        self.split(kernels, record, how);

        let (hidden, slot) = (kernels.layer.hidden, kernels.plan.slot);
        let tokens = step.x.len() / hidden;
        let top_k = step.ids.len() / tokens;
        refill(&mut self.rows, step.ids.len(), null());
        refill(&mut self.encoded, tokens, NO_ROUTE);
        self.routes.clear();
        self.inputs.clear();
        let scratch = self.scratch.as_mut_ptr();
        for (number, pass) in self.passes.iter().enumerate() {
            let plan = &kernels.paths[pass.path].plan;
            let granule_bytes = plan.interleaved.unwrap_or(0);
            // A part of a route's slot, which has this many bytes in one piece if the pass is interleaved.
            let part = |route: usize, offset: usize, bytes: usize| {
                let Range { start, end } = pass.routes;
                scratch.wrapping_add(if plan.interleaved.is_some() {
                    start * slot.bytes + (end - start) * offset + (route - start) * bytes
                } else {
                    route * slot.bytes + offset
                })
            };
            for route in pass.routes.clone() {
                let (place, mut owner) = (self.order[route], route);
                let token = place / top_k;
                if plan.input_per_token {
                    owner = owner.min(self.encoded[token]);
                    self.encoded[token] = owner;
                }
                if owner == route {
                    self.inputs.push((number, route));
                }
                let own_row = || part(route, slot.output, slot.bytes - slot.output).cast();
                let output = how.rows.map_or_else(own_row, |rows| rows.wrapping_add(place * hidden));
                self.rows[place] = output;
                self.routes.push(Route {
                    x: step.x[token * hidden..].as_ptr(),
                    gate_input: part(owner, if plan.shares_input { 0 } else { slot.gate_input }, granule_bytes),
                    up_input: part(owner, 0, granule_bytes),
                    down_input: part(route, slot.down_input, granule_bytes),
                    output,
                    weight: step.weights[place],
                });
            }
        }
    }

    /// Leaves nothing to compute but the sums of rows that earlier batches have written.
    pub fn fill_with_rows(&mut self, rows: impl Iterator<Item = *const f32>) {
        self.routes.clear();
        self.passes.clear();
        self.inputs.clear();
        self.rows.clear();
        self.rows.extend(rows);
    }

    /// A counting sort, which leaves each expert's cursor at the end of its routes.
    fn sort(&mut self, ids: &[i32], is_present: impl Fn(usize) -> bool) {
        let routed = || ids.iter().map(|&id| id as usize).enumerate().filter(|&(_, expert)| is_present(expert));
        self.experts.clear();
        for (_, expert) in routed() {
            if self.cursors[expert] == 0 {
                self.experts.push(expert);
            }
            self.cursors[expert] += 1;
        }
        let mut end = 0;
        for &expert in &self.experts {
            end += std::mem::replace(&mut self.cursors[expert], end);
        }
        refill(&mut self.order, end, NO_ROUTE);
        for (place, expert) in routed() {
            self.order[self.cursors[expert]] = place;
            self.cursors[expert] += 1;
        }
    }

    /// Gives each expert as few passes as its path allows, of like size.
    fn split(&mut self, kernels: &Kernels, record: impl Fn(usize) -> *const u8, Filling { dedup, exact, .. }: Filling) {
        self.passes.clear();
        let mut start = 0;
        for &expert in &self.experts {
            let end = std::mem::take(&mut self.cursors[expert]);
            let path = if dedup { kernels.path_for(end - start, exact) } else { 0 };
            let most = if dedup { kernels.paths[path].plan.most_routes } else { 1 };
            for passes_left in (1..=(end - start).div_ceil(most)).rev() {
                let routes = start..start + (end - start).div_ceil(passes_left);
                start = routes.end;
                self.passes.push(Pass { record: record(expert), path, routes });
            }
        }
    }
}

fn refill<T: Clone>(vector: &mut Vec<T>, length: usize, value: T) {
    vector.clear();
    vector.resize(length, value);
}
