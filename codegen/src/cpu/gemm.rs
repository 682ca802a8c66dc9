//! When the GEMM schedule takes over from the vector path.

use ftgen_formats::LayerSpec;
use ftgen_runtime::Precision;
use serde::Serialize;

use super::isa::Isa;
use super::print::splat;
use super::walk::Prefetch;
use crate::Problem;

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

    /// Without AMX, int8 dot products outrun bf16 ones, so only floats gain. Rounding both operands to bf16 would
    /// leave `precise` too little of its bound. Gate and up are multiplied together, so they need the same input.
    pub fn suits(problem: &Problem, isa: &Isa) -> bool {
        let (layer, pairs) = (&problem.layer, isa.has("avx512bf16") || isa.has("bf16"));
        let permuted = layer.gate.iter().chain([&layer.up]).any(|matrix| matrix.permuted);
        (isa.has("amx_bf16") || (pairs && all_floats(layer))) && problem.precision == Precision::Fast && !permuted
    }

    /// Expanding a granule of integers costs as much as multiplying it by this many routes on the vector path.
    pub fn fewest_routes(layer: &LayerSpec) -> i64 {
        if all_floats(layer) { 6 } else { 12 }
    }
}

fn all_floats(layer: &LayerSpec) -> bool {
    layer.matrices().all(|(_, matrix)| matrix.format.is_float())
}
