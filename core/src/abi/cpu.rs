//! The CPU's kernels, from `templates/cpu/`.

use serde::{Deserialize, Serialize};

use crate::kernel_struct;

/// Matrix instructions read whole groups of this many routes' inputs, past the last one too.
pub const ROUTE_PADDING: usize = 32;

kernel_struct! {
    /// One token's use of one expert. The inputs are encoded as their matrices want them.
    pub struct Route {
        x: *const f32 as "const float*",
        gate_input: *mut u8 as "u8*",
        up_input: *mut u8 as "u8*",
        down_input: *mut u8 as "u8*",
        output: *mut f32 as "float*",
        weight: f32 as "float",
    }
}

kernel_struct! {
    /// A piece of one expert's work, for `count` routes: at least one, and at most [`PathPlan::most_routes`].
    /// Preparing takes only the first, but is told how many its pass has.
    pub struct ExpertArgs {
        record: *const u8 as "const u8*",
        piece: usize as "u64",
        /// Where this thread will read next. It is only prefetched.
        next: *const u8 as "const u8*",
        routes: *const Route as "const Route*",
        count: usize as "u64",
    }
}

kernel_struct! {
    /// A range of one token's output, in granules.
    pub struct CombineArgs {
        /// A weighted row for each route, or null where it was skipped.
        rows: *const *const f32 as "const float* const*",
        top_k: usize as "u64",
        first: usize as "u64",
        granules: usize as "u64",
        y: *mut f32 as "float*",
    }
}

kernel_struct! {
    /// A granule of int8 activations. The arrays have an element for each group.
    pub struct Quantized {
        values: [i8; 32] as "i8[32]",
        scale: f32 as "float",
        /// The values' sum times the offset of the weights' bytes: where a dot product starts.
        starts: [i32; 2] as "i32[2]",
        sums: [f32; 2] as "float[2]",
        scaled_sums: [f32; 2] as "float[2]",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The vector path, then any that take over for experts with more routes.
    pub paths: Vec<PathPlan>,
    /// Tiles in a piece of the down matrix.
    pub down_tiles: usize,
    /// The most tasks that a thread claims at once, for each route that an expert has.
    pub claim: usize,
    /// Into how many claims a thread divides its share of the tasks that are left.
    pub portions: usize,
    pub slot: Slot,
}

/// One way through an expert, with entry points `NAME_prepare`, `NAME_gate_up` and `NAME_down`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathPlan {
    pub name: String,
    /// Whether it follows the written arithmetic, so that a token's bits do not depend on its batch.
    pub reproducible: bool,
    pub fewest_routes: usize,
    pub most_routes: usize,
    /// Whether a token's routes can share its encoded input.
    pub input_per_token: bool,
    /// If a pass's inputs lie granule by granule, across all of their slots: a route's bytes in each.
    pub interleaved: Option<usize>,
    /// Whether the gate reads the up matrix's input.
    pub shares_input: bool,
}

/// A route's scratch memory: the up matrix's input comes first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub gate_input: usize,
    pub down_input: usize,
    pub output: usize,
    pub bytes: usize,
}
