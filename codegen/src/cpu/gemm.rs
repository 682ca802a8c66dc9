//! When the GEMM schedule takes over from the vector path.

use ftgen_formats::LayerSpec;
use ftgen_runtime::Precision;
use serde::Serialize;

use super::isa::Isa;
use crate::Problem;

/// The context of `gemm.ll.tera`.
#[derive(Serialize)]
pub struct Gemm {
    /// The routes that one step multiplies.
    group: usize,
}

impl Gemm {
    /// Without AMX, int8 dot products outrun bf16 ones, so only floats gain. Rounding both operands to bf16 would
    /// leave `precise` too little of its bound.
    pub fn of(problem: &Problem, isa: &Isa) -> Option<Self> {
        let (tiles, pairs) = (isa.has("amx_bf16"), isa.has("avx512bf16") || isa.has("bf16"));
        let useful = tiles || (pairs && all_floats(&problem.layer));
        let group = if tiles { 32 } else { 8.min(isa.lanes) };
        (useful && problem.precision == Precision::Fast).then_some(Self { group })
    }

    /// Expanding a granule of integers costs as much as multiplying it by this many routes on the vector path.
    pub fn fewest_routes(layer: &LayerSpec) -> i64 {
        if all_floats(layer) { 8 } else { 16 }
    }
}

fn all_floats(layer: &LayerSpec) -> bool {
    layer.matrices().all(|(_, matrix)| matrix.format.is_float())
}
