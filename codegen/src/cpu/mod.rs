//! The CPU's kernels: LLVM IR for one layer on one tier.

mod codebook;
mod float;
mod gemm;
mod input;
mod integer;
mod isa;
mod path;
mod permute;
mod print;
mod walk;

use ftgen_formats::{Codes, Format, LINE_BYTES, MatrixLayout, Projection, RecordLayout};
use ftgen_runtime::abi::KernelStruct;
use ftgen_runtime::cpu::kernels::{CombineArgs, ExpertArgs, PathPlan, Plan, Quantized, ROUTE_PADDING, Route};
use serde_json::json;

use self::codebook::Search;
use self::float::FloatFormat;
use self::gemm::Gemm;
use self::input::Input;
use self::integer::IntegerFormat;
use self::isa::{Dot, Isa};
use self::path::{Matrix, Path};
use self::print::{Printer, Type};
use crate::graph::activation;
use crate::{Error, Generated, Key, Knob, Result, Schedule, render};

pub fn knobs(key: &Key) -> Vec<Knob> {
    let mut knobs = vec![
        // A thread prefetches the next window of weights in this many streams. The hardware's own prefetcher follows
        // each, and keeps more lines in flight than one stream does.
        Knob::new("streams", 4, [2, 4, 8]),
        Knob::new("experiment", 0, [0]),
        // 3 prefetches into L1, 2 and 1 into L2, and 0 around the caches.
        Knob::new("locality", 2, [0, 1, 2, 3]),
        // A thread claims at most this many tasks for each route that an expert has,
        Knob::new("claim", 2, [1, 2, 4]),
        // and at most its share of those that are left, divided by this.
        Knob::new("portions", 4, [2, 4, 8]),
        Knob::new("token_tile", 64, [16, 32, 64]),
    ];
    let Ok(isa) = key.target.parse().map(Isa::of) else { return knobs };
    // The inputs whose dot products take turns, to hide their latency. Sums of pairs have little.
    knobs.push(Knob::new("interleave", if isa.dot == Dot::Pairs { 1 } else { 4 }, [1, 2, 4, 8]));
    if key.problem.layer.matrices().any(|(_, matrix)| matches!(matrix.format.codes, Codes::Codebook(_))) {
        knobs.push(Search::knob(&isa));
    }
    if Gemm::suits(&key.problem, &isa) {
        knobs.push(Knob::new("gemm_from", Gemm::fewest_routes(&key.problem.layer), [4, 8, 16, 32]));
        knobs.push(Knob::new("gemm_tile", 128, [64, 128, 256]));
    }
    knobs
}

/// What a unit's functions have in common.
struct Settings {
    isa: Isa,
    search: Search,
    planes: usize,
    streams: usize,
    most_routes: usize,
}

/// The functions that multiply a tile: one for each of the layer's formats.
#[derive(Default)]
struct Formats {
    integers: Vec<IntegerFormat>,
    floats: Vec<FloatFormat>,
    /// Each format's symbol and input.
    known: Vec<(Format, String, Input)>,
}

impl Formats {
    fn find_or_add(&mut self, projection: Projection, matrix: &MatrixLayout, settings: &Settings) -> (String, Input) {
        let format = &matrix.spec.format;
        if let Some((_, symbol, input)) = self.known.iter().find(|known| known.0 == *format) {
            return (symbol.clone(), input.clone());
        }
        // Two formats may have one name, and differ in a group's size.
        let symbol = format!("{}.{}", projection.name(), format.name);
        let input = match format.codes {
            Codes::Float(float) => {
                &self.floats.push_mut(FloatFormat::new(symbol.clone(), float, matrix, settings)).input
            }
            _ => &self.integers.push_mut(IntegerFormat::new(symbol.clone(), matrix, settings)).input,
        };
        self.known.push((format.clone(), symbol.clone(), input.clone()));
        (symbol, input.clone())
    }
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    let (layer, knobs) = (&key.problem.layer, knobs(key));
    let knob = |name, least, most| match schedule.value(&knobs, name) {
        value if (least..=most).contains(&value) => Ok(value as usize),
        value => Err(Error::Input(format!("the knob {name} is {value}; it must be {least} to {most}"))),
    };
    let isa = Isa::of(key.target.parse()?);
    let searches = knobs.iter().any(|knob| knob.name == "codebook");
    let settings = Settings {
        search: Search::ALL[if searches { knob("codebook", 0, Search::best(&isa) as i64)? } else { 0 }],
        isa,
        planes: key.problem.precision.planes(),
        streams: 1 << knob("streams", 1, 8)?.ilog2(),
        most_routes: knob("token_tile", 1, 128)?,
    };
    let (layout, mut formats) = (RecordLayout::new(layer), Formats::default());

    let matrix = |(projection, matrix)| {
        let (function, input) = formats.find_or_add(projection, matrix, &settings);
        Matrix::new(projection, matrix, function, input, settings.most_routes)
    };
    let vector = PathPlan {
        name: "vector".into(),
        reproducible: true,
        fewest_routes: 1,
        most_routes: settings.most_routes,
        input_per_token: true,
        interleaved: false,
        shares_input: true,
    };
    let mut paths = vec![Path::new(vector, layer, layout.matrices().map(matrix).collect())];
    let gemm = Gemm::suits(&key.problem, &settings.isa).then(|| Gemm::new(&settings.isa, settings.streams));
    if gemm.is_some() {
        let (fewest_routes, most_routes) = (knob("gemm_from", 1, 1 << 20)?, knob("gemm_tile", 1, 256)?);
        let matrix = |(projection, matrix)| {
            let function = formats.find_or_add(projection, matrix, &settings).0;
            Matrix::new(projection, matrix, function, Input::bf16(), most_routes.next_multiple_of(ROUTE_PADDING))
        };
        let plan = PathPlan {
            name: "gemm".into(),
            reproducible: false,
            fewest_routes,
            most_routes,
            input_per_token: false,
            interleaved: true,
            shares_input: true,
        };
        paths.push(Path::new(plan, layer, layout.matrices().map(matrix).collect()));
    }
    let mut inputs = Vec::new();
    for input in paths.iter().flat_map(Path::inputs) {
        if !inputs.contains(&input) {
            inputs.push(input);
        }
    }

    // A window is a tile of gate and one of up, or about as many bytes of down, in pairs of tiles.
    let window_bytes = layout.up.tile_stride;
    let plan = Plan {
        paths: paths.iter().map(|path| path.plan.clone()).collect(),
        down_tiles: 2 * ((window_bytes + layout.down.tile_stride) / (2 * layout.down.tile_stride)).max(1),
        claim: knob("claim", 1, 64)?,
        portions: knob("portions", 1, 64)?,
        slot: path::slot(&paths, layer),
    };
    let (graph, result) = activation(layer.activation);
    let mut printer = Printer::new(&graph, "a");
    let activated = printer.typed(result, Type::Floats);
    let context = json!({
        "title": key.name(),
        "prelude": render(&format!("cpu/isa/{}.ll.tera", settings.isa.prelude), &settings.isa)?,
        "lanes": settings.isa.lanes,
        "has": settings.isa.has,
        "args": {
            "expert": ExpertArgs::offsets(),
            "combine": CombineArgs::offsets(),
            "route": Route::offsets(),
            "route_bytes": size_of::<Route>(),
        },
        "quantized": Quantized::offsets(),
        "hidden": layer.hidden,
        "weight_on_input": layer.weight_on_input,
        "activation": printer.finish(vec![activated]),
        "integers": formats.integers,
        "floats": formats.floats,
        "inputs": inputs,
        "paths": paths,
        "gemm": gemm,
        "down_tiles": plan.down_tiles,
        "window_bytes": window_bytes,
        "first_lines": (window_bytes / settings.streams).div_ceil(LINE_BYTES),
        "streams": settings.streams,
        "experiment": knob("experiment", 0, 99)?,
        "interleave": knob("interleave", 1, 8)?,
        "locality": knob("locality", 0, 3)?,
    });
    Ok(Generated::new(render("cpu/unit.ll.tera", &context)?, &plan))
}
