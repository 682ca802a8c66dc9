//! A path is one way through an expert: a function and a form of input for each matrix.

use ftgen_formats::{Codes, Factor, GRANULE, LINE_BYTES, LayerSpec, MatrixLayout, Projection};
use ftgen_runtime::cpu::kernels::{PathPlan, Slot};
use serde::Serialize;

use super::float::FloatFormat;
use super::input::Input;
use super::print::splat;

/// The context of `expert.ll.tera`.
#[derive(Serialize)]
pub struct Path {
    #[serde(flatten)]
    pub plan: PathPlan,
    /// The gate, if there is one, and up.
    inner: Vec<Matrix>,
    down: Matrix,
}

#[derive(Serialize)]
pub struct Matrix {
    name: &'static str,
    /// What multiplies a tile.
    function: String,
    input: Input,
    most_inputs: usize,
    granules: usize,
    first_tile: usize,
    tile_bytes: usize,
    tile_stride: usize,
    is_panel: bool,
    unit: String,
    factor: Option<RowValues>,
    bias: Option<RowValues>,
    order_offset: Option<usize>,
}

#[derive(Serialize)]
struct RowValues {
    offset: usize,
    per_row: bool,
}

impl Matrix {
    pub fn new(projection: Projection, layout: &MatrixLayout, function: String, input: Input, routes: usize) -> Self {
        let format = &layout.spec.format;
        let gain = if let Codes::Float(float) = format.codes { FloatFormat::gain(float) } else { 1.0 };
        let per_row = layout.spec.factor == Factor::PerRow;
        Self {
            name: projection.name(),
            most_inputs: routes * input.planes,
            granules: layout.columns / GRANULE,
            first_tile: layout.first_tile,
            tile_bytes: layout.tile_bytes,
            is_panel: FloatFormat::is_panel(format),
            tile_stride: layout.tile_stride,
            unit: splat(gain * (format.unit_log2 as f32).exp2()),
            factor: layout.factor_offset.map(|offset| RowValues { offset, per_row }),
            bias: layout.bias_offset.map(|offset| RowValues { offset, per_row: true }),
            order_offset: layout.order_offset,
            function,
            input,
        }
    }

    fn input_bytes(&self) -> usize {
        self.granules * self.input.granule_bytes
    }
}

impl Path {
    /// Completes the plan from the layer's matrices, the last of which is down.
    pub fn new(mut plan: PathPlan, layer: &LayerSpec, mut inner: Vec<Matrix>) -> Self {
        let down = inner.pop().expect("a layer has a down matrix");
        let permuted = inner.iter().any(|matrix| matrix.order_offset.is_some());
        plan.input_per_token &= !permuted && !layer.weight_on_input;
        plan.shares_input = !permuted && inner.iter().all(|matrix| matrix.input == inner[0].input);
        Self { plan, inner, down }
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.inner.iter().chain([&self.down]).map(|matrix| &matrix.input)
    }
}

/// A route's scratch memory, with room for whichever path it takes.
pub fn slot(paths: &[Path], layer: &LayerSpec) -> Slot {
    let most = |bytes: fn(&Path) -> usize| paths.iter().map(bytes).fold(0, usize::max);
    let gate_input = most(|path| path.inner.last().map_or(0, Matrix::input_bytes));
    let down_input = gate_input + most(|path| if path.plan.shares_input { 0 } else { path.inner[0].input_bytes() });
    let output = down_input + most(|path| path.down.input_bytes());
    // An odd number of lines spreads the same column of many routes over the sets of the cache.
    let lines = (output + size_of::<f32>() * layer.hidden) / LINE_BYTES;
    Slot { gate_input, down_input, output, bytes: (lines | 1) * LINE_BYTES }
}
