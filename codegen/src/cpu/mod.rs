//! The CPU's kernels: LLVM IR for one layer on one tier.

mod codebook;
mod float;
mod gemm;
mod input;
mod integer;
mod isa;
mod knobs;
mod path;
mod permute;
mod print;
mod walk;

use ftgen_core::abi::KernelStruct;
use ftgen_core::abi::cpu::{CombineArgs, ExpertArgs, Plan, Quantized, Route};
use ftgen_formats::{Codes, Format, LINE_BYTES, MatrixLayout, Projection, RecordLayout};
use serde_json::json;

use self::codebook::Search;
use self::float::FloatFormat;
use self::gemm::Gemm;
use self::input::Input;
use self::integer::IntegerFormat;
use self::isa::Isa;
pub use self::knobs::knobs;
use self::path::{Method, Path};
use self::print::{Printer, Type};
use crate::graph::activation;
use crate::schedule::Choices;
use crate::{Generated, Key, Result, Schedule, render, rest};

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
    let (layer, choices, isa) = (&key.problem.layer, Choices::new(knobs(key), schedule), Isa::of(key.target.parse()?));
    let methods = Method::all(&key.problem, &isa);
    // The vector functions multiply the rests of the other integer paths too.
    let mut most_routes = 0;
    for method in methods.iter().filter(|&&method| method != Method::Gemm) {
        most_routes = most_routes.max(method.most_routes(&choices)?);
    }
    let settings = Settings {
        search: Search::ALL[choices.within("codebook", 0..=Search::best(&isa) as usize)?],
        isa,
        planes: key.problem.precision.planes(),
        streams: 1 << choices.within("streams", 1..=8)?.ilog2(),
        most_routes,
    };
    let (layout, mut formats) = (RecordLayout::new(layer), Formats::default());
    let path = |&method| {
        Path::new(method, &key.problem, &choices, |projection, matrix| {
            formats.find_or_add(projection, matrix, &settings)
        })
    };
    let paths = methods.iter().map(path).collect::<Result<Vec<_>>>()?;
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
        claim: choices.within("claim", 1..=64)?,
        portions: choices.within("portions", 1..=64)?,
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
        "coarse": {"from": rest::COARSE_FROM, "small_code": rest::SMALL_CODE},
        "hidden": layer.hidden,
        "weight_on_input": layer.weight_on_input,
        "activation": printer.finish(vec![activated]),
        "integers": formats.integers,
        "floats": formats.floats,
        "inputs": inputs,
        "paths": paths,
        "blocked": methods.contains(&Method::Blocked),
        "strip": choices.within("strip", 1..=8)?,
        "tiles": methods.contains(&Method::Tiles),
        "gemm": methods.contains(&Method::Gemm).then(|| Gemm::new(&settings.isa, settings.streams)),
        "down_tiles": plan.down_tiles,
        "window_bytes": window_bytes,
        "first_lines": (window_bytes / settings.streams).div_ceil(LINE_BYTES),
        "streams": settings.streams,
        "interleave": choices.within("interleave", 1..=8)?,
        "locality": choices.within("locality", 0..=3)?,
    });
    Ok(Generated::new(render("cpu/unit.ll.tera", &context)?, &plan))
}
