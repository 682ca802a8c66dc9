//! The GPU's grouped products, from `templates/gpu/prefill/`.

use serde::{Deserialize, Serialize};

use super::DevicePtr;
use crate::kernel_struct;

/// The block size of the kernels that stage and combine rows.
pub const ROW_THREADS: u32 = 256;

/// How a grouped product is cut into launches. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// A launch for each expert.
    PerExpert,
    /// One launch with every routed expert padded or clipped to this many rows, and one for what is left.
    PadAndClip(u32),
    /// One launch, without padding.
    Ragged,
}

impl Strategy {
    pub const MOST_THRESHOLD: u32 = 4096;

    pub const fn threshold(self) -> u32 {
        if let Self::PadAndClip(threshold) = self { threshold } else { 0 }
    }
}

/// What the matrix unit multiplies, by PTX's name. Later ones are narrower.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    #[default]
    Bf16,
    E4m3,
}

impl Operand {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::E4m3 => 1,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrefillPlan {
    /// Unless it is bf16, each pass has a kernel `narrow_NAME`, which converts its input.
    #[serde(default)]
    pub operand: Operand,
    /// In launch order; the last is down.
    pub passes: Vec<PassPlan>,
    /// The most routes in a tile.
    pub tile_routes: usize,
    #[serde(default)]
    pub low: Option<LowPlan>,
    pub gemm_threads: u32,
    pub sort_threads: u32,
    pub strategy: Strategy,
}

/// The kernels `sort_low` and `gemm_NAME_low`, whose lower tiles suit experts with few rows. They give the same bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LowPlan {
    /// They serve a batch with up to so many routes for each expert.
    pub most_rows: usize,
    pub tile_routes: usize,
    /// For each pass.
    pub shared_bytes: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PassPlan {
    /// Its kernels are `stage_NAME` and `gemm_NAME`.
    pub name: String,
    /// The width of its input's rows.
    pub padded_columns: usize,
    /// Its input has a row per token rather than per route.
    pub gathers: bool,
    pub shared_bytes: u32,
}

kernel_struct! {
    /// An entry of the sorted list.
    pub struct SortedRoute {
        route: u32 as "u32",
        weight: f32 as "float",
    }
}

kernel_struct! {
    /// Neighbours in the sorted list that have one expert.
    pub struct Tile {
        record: DevicePtr as "u64",
        first: u32 as "u32",
        routes: u16 as "u16",
        /// The rows to multiply: `routes`, or more under pad-and-clip.
        padded: u16 as "u16",
    }
}

kernel_struct! {
    /// The parameter of every prefill kernel.
    #[derive(Default)]
    pub struct PrefillArguments {
        x: DevicePtr as "const void*",
        ids: DevicePtr as "const void*",
        weights: DevicePtr as "const void*",
        y: DevicePtr as "void*",
        fault: DevicePtr as "u32*",
        /// The first expert's record, unless `addresses` has each one's.
        records: DevicePtr as "u64",
        addresses: DevicePtr as "const u64*",
        /// If not null, added to `y`: `[tokens, hidden]`.
        carried: DevicePtr as "const float*",
        /// If not null, row `host_rows[token]` is added to `y` unless that is negative.
        host_sums: DevicePtr as "const float*",
        host_rows: DevicePtr as "const i32*",
        routes: DevicePtr as "SortedRoute*",
        tiles: DevicePtr as "Tile*",
        /// Each segment's first tile, then the numbers of tiles and of sorted routes.
        segments: DevicePtr as "u32*",
        /// The items that a product's blocks have claimed; 0 between launches.
        claims: DevicePtr as "u32*",
        staged: DevicePtr as "u8*",
        gate: DevicePtr as "float*",
        hidden: DevicePtr as "u8*",
        rows: DevicePtr as "u8*",
        /// `ceil(2^32 / top_k)`, which divides exactly below 2^24 routes.
        top_k_inverse: u64 as "u64",
        tokens: u32 as "u32",
        top_k: u32 as "u32",
        x_type: u32 as "u32",
        id_type: u32 as "u32",
        weight_type: u32 as "u32",
        y_type: u32 as "u32",
        first_id: u32 as "u32",
        experts: u32 as "u32",
        id_limit: u32 as "u32",
        threshold: u32 as "u32",
        first_segment: u32 as "u32",
        end_segment: u32 as "u32",
    }
}
