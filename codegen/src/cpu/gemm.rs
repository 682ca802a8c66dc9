//! The GEMM's constants.

use serde::Serialize;

use super::isa::Isa;
use super::print::splat;
use super::walk::Prefetch;

/// The context of `gemm.ll.tera`.
#[derive(Serialize)]
pub struct Gemm {
    /// The routes that one step multiplies.
    group: usize,
    /// A quarter of a step's lines.
    prefetches: Vec<Prefetch>,
    surplus: String,
}

/// Cutting a float to bf16 takes this much off it on average: half a unit in the last place, over mantissas that are
/// spread evenly on a log scale. Raising the scales by it is almost as good as rounding, and costs nothing per weight.
const MEAN_CUT: f32 = 0.72 / 256.0;

impl Gemm {
    pub fn new(isa: &Isa, streams: usize) -> Self {
        Self {
            group: if isa.has("amx_bf16") { 32 } else { 8.min(isa.lanes) },
            prefetches: (0..8).map(|line| Prefetch::new(line, streams)).collect(),
            surplus: splat(1.0 + MEAN_CUT),
        }
    }
}
