//! A path is one way through an expert: a function and a form of input for each matrix.

use ftgen_core::Precision;
use ftgen_core::abi::cpu::{PathPlan, ROUTE_PADDING, Slot};
use ftgen_formats::{Codes, Factor, Format, GRANULE, LINE_BYTES, LayerSpec, MatrixLayout, Projection, RecordLayout};
use serde::Serialize;

use super::float::FloatFormat;
use super::input::Input;
use super::isa::Isa;
use super::print::splat;
use crate::graph::Decoder;
use crate::schedule::Choices;
use crate::{Problem, Result, rest};

/// A later one is preferred, where an expert has enough routes for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Vector,
    /// The vector path's arithmetic, for several vectors of rows and several inputs at a time.
    Blocked,
    /// The vector path's arithmetic, with AMX's int8 tiles for the dot products.
    Tiles,
    /// Both operands in bf16.
    Gemm,
}

impl Method {
    pub fn all(problem: &Problem, isa: &Isa) -> Vec<Self> {
        let methods = [Self::Vector, Self::Blocked, Self::Tiles, Self::Gemm];
        methods.into_iter().filter(|method| method.suits(problem, isa)).collect()
    }

    fn suits(self, Problem { layer, precision }: &Problem, isa: &Isa) -> bool {
        match self {
            Self::Vector => true,
            Self::Blocked => {
                let is_wanted = (isa.has("avx2") && !isa.has("amx_int8")) || isa.has("dotprod");
                is_wanted && every(layer, |format| !format.is_float())
            }
            // Sums leave the tiles after every group, and 16 columns do not repay that.
            Self::Tiles => {
                isa.has("amx_int8") && every(layer, |format| !format.is_float() && Decoder::groups(format) == 1)
            }
            // Without AMX, int8 dot products outrun bf16 ones, so only floats gain. Rounding both operands would leave
            // `precise` too little of its bound. Gate and up are multiplied together, so they need the same input.
            Self::Gemm => {
                let pairs = (isa.has("avx512bf16") || isa.has("bf16")) && every(layer, Format::is_float);
                (isa.has("amx_bf16") || pairs) && precision.basis() == Precision::Fast && !is_permuted(layer)
            }
        }
    }

    /// Matrix instructions read a granule of many routes from one place.
    const fn is_interleaved(self) -> bool {
        matches!(self, Self::Tiles | Self::Gemm)
    }

    const fn name(self) -> &'static str {
        ["vector", "blocked", "tiles", "gemm"][self as usize]
    }

    /// For the most routes of a pass, and for the fewest that take this method.
    pub const fn knob_names(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Vector => ("token_tile", None),
            Self::Blocked => ("blocked_tile", Some("blocked_from")),
            Self::Tiles => ("tiles_tile", Some("tiles_from")),
            Self::Gemm => ("gemm_tile", Some("gemm_from")),
        }
    }

    /// Those knobs' defaults.
    pub fn usual_routes(self, layer: &LayerSpec) -> (i64, i64) {
        match self {
            Self::Vector => (64, 1),
            Self::Blocked | Self::Tiles => (64, 12),
            Self::Gemm => (128, if every(layer, Format::is_float) { 5 } else { 16 }),
        }
    }

    pub fn most_routes(self, choices: &Choices) -> Result<usize> {
        // Their totals lie on the stack.
        let most = if self == Self::Gemm { 256 } else { 128 };
        choices.within(self.knob_names().0, 1..=most)
    }
}

fn every(layer: &LayerSpec, test: impl Fn(&Format) -> bool) -> bool {
    layer.matrices().all(|(_, matrix)| test(&matrix.format))
}

fn is_permuted(layer: &LayerSpec) -> bool {
    layer.gate.iter().chain([&layer.up]).any(|matrix| matrix.permuted)
}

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
struct Matrix {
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
    rest: Option<Rest>,
}

/// The context of `rest.ll.tera`.
#[derive(Serialize)]
struct Rest {
    /// The vector path's, which can multiply some granules of one block.
    function: String,
    block_bytes: usize,
}

#[derive(Serialize)]
struct RowValues {
    offset: usize,
    per_row: bool,
}

impl Matrix {
    /// `symbol` and `input` are the vector path's.
    fn new(
        method: Method,
        projection: Projection,
        layout: &MatrixLayout,
        (symbol, input): (String, Input),
        routes: usize,
        precision: Precision,
    ) -> Self {
        let has_rest =
            projection != Projection::Down && method != Method::Gemm && rest::is_kept(&layout.spec.format, precision);
        let rest = has_rest.then(|| Rest { function: format!("{symbol}.many"), block_bytes: layout.block.stride() });
        let (function, input, routes) = match method {
            Method::Vector => (symbol, input, routes),
            Method::Blocked => (symbol + ".blocked", input, routes),
            Method::Tiles => (symbol + ".tiles", input, routes),
            Method::Gemm => (symbol, Input::bf16(), routes.next_multiple_of(ROUTE_PADDING)),
        };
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
            rest,
        }
    }

    fn input_bytes(&self) -> usize {
        // The rest has a line for each granule, and then one for its marks.
        self.granules * self.input.granule_bytes + self.rest.as_ref().map_or(0, |_| (self.granules + 1) * LINE_BYTES)
    }
}

impl Path {
    /// `find` gives a matrix's function and input on the vector path.
    pub fn new(
        method: Method,
        Problem { layer, precision }: &Problem,
        choices: &Choices,
        mut find: impl FnMut(Projection, &MatrixLayout) -> (String, Input),
    ) -> Result<Self> {
        let (layout, most_routes) = (RecordLayout::new(layer), method.most_routes(choices)?);
        let matrix = |(projection, layout)| {
            Matrix::new(method, projection, layout, find(projection, layout), most_routes, *precision)
        };
        let mut inner: Vec<_> = layout.matrices().map(matrix).collect();
        let down = inner.pop().expect("a layer has a down matrix");
        let plan = PathPlan {
            name: method.name().into(),
            reproducible: method != Method::Gemm,
            fewest_routes: method.knob_names().1.map_or(Ok(1), |knob| choices.within(knob, 1..=1 << 20))?,
            most_routes,
            input_per_token: !method.is_interleaved() && !is_permuted(layer) && !layer.weight_on_input,
            interleaved: method.is_interleaved().then_some(down.input.granule_bytes),
            shares_input: !is_permuted(layer) && inner.iter().all(|matrix| matrix.input == inner[0].input),
        };
        Ok(Self { plan, inner, down })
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
