//! The grouped tensor-core products that serve long batches.

mod expansion;
mod pass;
mod shape;

use std::collections::BTreeSet;

use ftgen_core::Precision;
use ftgen_core::abi::FAULT_BAD_ID;
use ftgen_core::abi::KernelStruct;
use ftgen_core::abi::prefill::{
    LowPlan, Operand, PrefillArguments, PrefillPlan, ROW_THREADS, SortedRoute, Strategy, Tile,
};
use ftgen_core::target::{MatrixUnit, Target};
use ftgen_formats::{Activation, RecordLayout};
use pass::Product;
use serde_json::json;
use shape::Shape;

use super::print;
use crate::graph::{self, Op};
use crate::schedule::Choices;
use crate::{Generated, Key, Knob, Result, Schedule, render};

/// The newest NVIDIA instructions that the kernels use.
const NEWEST_GENERATION: i64 = 90;
const MOST_SHARED_KIB: i64 = 256;

pub fn knobs(key: &Key) -> Vec<Knob> {
    let unit = Target::parse(&key.target).map_or(MatrixUnit::Basic, |target| target.row().matrix_unit);
    // A row of the tallest tile takes a register. Only Hopper can hand the copying threads' registers to the others.
    let (height, heights) = match unit {
        MatrixUnit::Warpgroup => (160, vec![128, 160, 176]),
        MatrixUnit::Warp => (80, vec![64, 80, 96]),
        MatrixUnit::Basic => (64, vec![32, 64]),
    };
    vec![
        Knob::new("height", height, heights),
        // The low tiles serve a batch with up to so many rows for each expert. Beyond that, they would cut up the
        // hot experts of real routes too often.
        Knob::new("low_rows", if unit == MatrixUnit::Warpgroup { 24 } else { 32 }, [16, 24, 32]),
        // Products between two commits to the matrix unit.
        Knob::new("batch", 1, if unit == MatrixUnit::Warpgroup { vec![1, 2] } else { vec![1] }),
        // 0 is the ragged strategy, -1 a launch per expert, and any other value the threshold of pad-and-clip.
        Knob::new("threshold", 0, [0, 128, 256, 512]),
        // The newest NVIDIA instructions to use. Lowering it runs an older card's code on a newer one.
        Knob::new("generation", NEWEST_GENERATION, [NEWEST_GENERATION]),
        // A block's shared memory, if less than the card's: another card's limit, to go with its generation.
        Knob::new("shared_kib", MOST_SHARED_KIB, [MOST_SHARED_KIB]),
        // The lanes that hand a warp's stage back. One is enough, but racecheck can follow only all 32.
        Knob::new("arrivals", 1, [1]),
    ]
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    let (layer, target) = (&key.problem.layer, Target::parse(&key.target)?);
    let (choices, row) = (Choices::new(knobs(key), schedule), target.row());
    let is_tile = |height| (16..=256).contains(&height) && height % 16 == 0;
    let tallest = choices.checked("height", "a multiple of 16, up to 256", is_tile)? as usize;
    let is_generation = |value| matches!(value, 0 | 75 | 80 | 89 | 90);
    let generation = choices.checked("generation", "0, 75, 80, 89 or 90", is_generation)?;
    let thresholds = -1..=i64::from(Strategy::MOST_THRESHOLD);
    let threshold =
        choices.checked("threshold", format!("-1 to {}", thresholds.end()), |value| thresholds.contains(&value))?;
    let record = RecordLayout::new(layer);
    let passes = Product::all(&record);
    let precision = key.problem.precision;
    let may_narrow = precision == Precision::Fp8 && row.operand >= Operand::E4m3 && generation >= 89;
    let is_exact = layer.matrices().all(|(_, matrix)| expansion::fits_e4m3(&matrix.format));
    let operand = if may_narrow && is_exact { Operand::E4m3 } else { Operand::Bf16 };
    let shared_bytes = row.shared_bytes.min(choices.within("shared_kib", 64..=MOST_SHARED_KIB as usize)? << 10);
    let unit = if generation < 90 { row.matrix_unit.min(MatrixUnit::Warp) } else { row.matrix_unit };
    let (warps, planes) = (if shared_bytes > 64 << 10 { 8 } else { 4 }, precision.planes());
    let shape = Shape { unit, warps, height: tallest, planes, operand, blocks: 1, shared_bytes, is_low: false };
    let (shape, low_rows) = (shape.fit(&passes), choices.within("low_rows", 0..=usize::MAX)?);
    let low = shape.low(&passes).filter(|_| low_rows > 0);
    let shapes: Vec<_> = std::iter::once(shape).chain(low).collect();
    let plan = PrefillPlan {
        operand,
        passes: passes.iter().map(|pass| pass.plan(shape)).collect(),
        tile_routes: shape.tile_routes(),
        low: low.map(|low| LowPlan {
            most_rows: low_rows / planes,
            tile_routes: low.tile_routes(),
            shared_bytes: passes.iter().map(|pass| pass.plan(low).shared_bytes).collect(),
        }),
        gemm_threads: shape.warps as u32 * 48,
        sort_threads: if row.matrix_unit >= MatrixUnit::Warp { 1024 } else { 256 },
        strategy: match threshold {
            -1 => Strategy::PerExpert,
            0 => Strategy::Ragged,
            threshold => Strategy::PadAndClip(threshold as u32),
        },
    };
    let paired = precision.basis() == Precision::Fast && row.matrix_unit >= MatrixUnit::Warp && generation >= 80;
    let context = json!({
        "key": key.name(),
        "target": target,
        "generation": generation,
        "hidden": layer.hidden,
        "experts": layer.experts,
        "record_bytes": record.bytes,
        "weight_on_input": layer.weight_on_input,
        "activation": activation(layer.activation),
        "fault_bad_id": FAULT_BAD_ID,
        "operand": operand,
        "operand_bytes": operand.bytes(),
        "arrivals": choices.checked("arrivals", "1 or 32", |value| matches!(value, 1 | 32))?,
        "planes": shape.planes,
        "warps": shape.warps,
        "batch": choices.within("batch", 1..=2)?,
        "heights": shapes.iter().flat_map(|shape| shape.heights()).collect::<BTreeSet<_>>(),
        "shapes": shapes.iter().map(|shape| shape.context()).collect::<Vec<_>>(),
        "sort_threads": plan.sort_threads,
        "row_threads": ROW_THREADS,
        "structs": ([SortedRoute::c_definition(), Tile::c_definition(), PrefillArguments::c_definition()].join("\n")),
        "passes": passes.iter().map(|pass| pass.context(&shapes, paired)).collect::<Vec<_>>(),
    });
    Ok(Generated::new(render("gpu/prefill.cu.tera", &context)?, &plan))
}

/// The body of `activate`, with the hardware's exponential: this path promises no equal bits, and the exact one would
/// cost a tenth of the product.
fn activation(kind: Activation) -> String {
    let mut operands = Vec::new();
    let (graph, result) = graph::activation_with(kind, &mut |graph, value, exponent| {
        operands = vec![value, exponent];
        graph.push(Op::Input(2))
    });
    let input = |op| match op {
        Op::Input(0) => "as_bits(gate)".to_owned(),
        Op::Input(1) => "as_bits(up)".to_owned(),
        _ => format!("as_bits(over_one_plus_exp({}, {}))", print::float(operands[0]), print::float(operands[1])),
    };
    let statements = print::statements(&graph, &[&operands[..], &[result]].concat(), &input);
    format!("    {}\n    return {};", statements.join("\n    "), print::float(result))
}
