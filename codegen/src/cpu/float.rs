//! Float formats.

use ftgen_formats::{Codes, Float, Format, MatrixLayout, Role};
use serde::Serialize;

use super::Settings;
use super::input::Input;
use super::print::{Printer, Program, Type};
use super::walk::{GRANULES, Prefetch, Walk};
use crate::graph::{BlockReader, Decoder, FloatOp, Graph};

/// The context of `float.ll.tera`.
#[derive(Serialize)]
pub struct FloatFormat {
    name: String,
    symbol: String,
    pub input: Input,
    most_inputs: usize,
    walk: Walk,
    float: Float,
    bits: usize,
    /// The columns in a vector of widened weights.
    span: usize,
    codes_offset: usize,
    groups: usize,
    /// A block's scales, group by group; none if the format has none.
    scales: Program,
    /// For each eight columns of a granule.
    prefetches: Vec<Vec<Prefetch>>,
    is_panel: bool,
}

impl FloatFormat {
    pub fn new(symbol: String, float: Float, matrix: &MatrixLayout, settings: &Settings) -> Self {
        let (format, layout, mut graph) = (&matrix.spec.format, &matrix.block, Graph::default());
        let groups = Decoder::groups(format);
        let scale = |index: usize| {
            let reader = &BlockReader { layout, granule: index / groups };
            let mut decoder = Decoder { graph: &mut graph, format, layout, reader };
            let factors = [Role::Scale, Role::BlockScale].map(|role| decoder.field(role, index % groups));
            factors.into_iter().flatten().reduce(|scale, outer| graph.float(FloatOp::Mul, scale, outer))
        };
        let scales: Vec<_> = (0..GRANULES * groups).filter_map(scale).collect();
        let mut printer = Printer::new(&graph, "header");
        let scales = scales.into_iter().map(|scale| printer.typed(scale, Type::Floats)).collect();
        let walk = Walk::new(layout, settings.isa.lanes, settings.streams);
        Self {
            name: format.name.clone(),
            input: Input::f32(),
            most_inputs: settings.most_routes,
            bits: float.bits(),
            span: match float {
                Float::F32 | Float::Bf16 => 1,
                Float::E4m3 if settings.isa.has("gfni") => 1,
                _ => 2,
            },
            codes_offset: layout.codes_offset,
            is_panel: Self::is_panel(format),
            scales: printer.finish(scales),
            prefetches: walk.prefetches(1, 4),
            symbol,
            walk,
            float,
            groups,
        }
    }

    /// Whether its blocks are the GEMM's panels as they are stored.
    pub fn is_panel(format: &Format) -> bool {
        format.codes == Codes::Float(Float::Bf16) && format.fields.is_empty()
    }

    /// What the widened weights lack of their values: E4M3 keeps its exponent bits, under a bias that is 8 more.
    pub fn gain(float: Float) -> f32 {
        if float == Float::E4m3 { 256.0 } else { 1.0 }
    }
}
