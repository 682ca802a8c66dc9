//! The GPU's kernels for few tokens, from `templates/gpu/decode/`.

use serde::{Deserialize, Serialize};

use crate::kernel_struct;

/// The routes of a chunk: dedup has a thread for each.
pub const MOST_ROUTES: usize = 1024;
/// The u32s of a group of routes to one expert: its slot, its count, and up to eight routes with their weights.
pub const GROUP_WORDS: usize = 16;
pub const SUM_THREADS: u32 = 128;

kernel_struct! {
    /// What every kernel of the family is given.
    pub struct DecodeArguments {
        x: u64 as "const void*",
        ids: u64 as "const void*",
        weights: u64 as "const void*",
        y: u64 as "void*",
        records: u64 as "const u8*",
        fault: u64 as "u32*",
        groups: u64 as "u32*",
        inputs: u64 as "u8*",
        hidden: u64 as "u8*",
        /// Each route's weighted row. Null where one token's kernel sums them itself.
        rows: u64 as "float*",
        tokens: u32 as "u32",
        top_k: u32 as "u32",
        /// The most routes in a group, as a power of two.
        group_log2: u32 as "u32",
        first_present: i32 as "i32",
        end_present: i32 as "i32",
        id_limit: i32 as "i32",
        x_type: u32 as "u32",
        ids_type: u32 as "u32",
        weights_type: u32 as "u32",
        y_type: u32 as "u32",
    }
}

/// A kernel's blocks for one route or group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// A batch's kernels for groups of up to `tokens` routes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grouping {
    pub tokens: usize,
    pub up: Shape,
    pub down: Shape,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecodePlan {
    pub single_up: Shape,
    pub single_down: Shape,
    /// The most tokens that those two take. The first bundles' take one, and have no such figure.
    #[serde(default)]
    pub single_tokens: usize,
    /// Narrow, then wide.
    pub groupings: [Grouping; 2],
    /// The most routes that run in narrow groups.
    pub narrow_routes: usize,
    /// Whether x is quantized for each route rather than for each token.
    pub input_per_route: bool,
    /// Of one quantized x.
    pub input_bytes: usize,
    /// Of one route's quantized activations.
    pub hidden_bytes: usize,
}
