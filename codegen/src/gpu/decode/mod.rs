//! Dedup and the expert kernels for few tokens; see `docs/gpu-kernels.md`.

mod matrix;

use ftgen_formats::{BLOCK, Codes, Float, GRANULE, LINE_BYTES, LayerSpec, RecordLayout, TILE_ROWS, limits};
use ftgen_runtime::Precision;
use ftgen_runtime::abi::KernelStruct;
use ftgen_runtime::gpu::decode::{DecodeArguments, DecodePlan, GROUP_WORDS, MOST_ROUTES, SUM_THREADS, Shape};
use ftgen_runtime::gpu::driver::Target;
use ftgen_runtime::step::FAULT_BAD_ID;
use serde::Serialize;

use self::matrix::{Matrix, Place};
use super::print;
use crate::{Error, Generated, Key, Knob, Result, Schedule, render};

const WARP: usize = 32;
/// A warp's lanes hold this many tiles.
const WARP_TILES: usize = 4;
/// The static shared memory that every card allows, less room for an epilogue's rows.
const SHARED_BYTES: usize = 43 * 1024;
/// Warps that fill a large card once. One token's kernels are fastest when all their blocks run at the same time.
const CARD_WARPS: usize = 1600;
/// What one token's first kernel may bring to L2 for its second.
const PREFETCHED_BYTES: usize = 24 << 20;

pub fn knobs(key: &Key) -> Vec<Knob> {
    let layer = &key.problem.layer;
    let single_up_warps = CARD_WARPS / (layer.intermediate.div_ceil(channels(layer)) * layer.top_k);
    let single_down_warps = CARD_WARPS / (layer.hidden / TILE_ROWS);
    // f32 weights have no tensor-core path, so each column costs its full arithmetic.
    let plain = layer.matrices().any(|(_, matrix)| matrix.format.codes == Codes::Float(Float::F32));
    vec![
        // The most warps in a block, by kernel.
        Knob::new("single_up_warps", single_up_warps.clamp(2, 16) as i64, [2, 4, 6, 8, 12, 16]),
        Knob::new("single_down_warps", single_down_warps.clamp(2, 16) as i64, [2, 4, 6, 8, 12, 16]),
        Knob::new("up_warps", 4, [1, 2, 4, 8]),
        Knob::new("down_warps", 4, [1, 2, 4, 8]),
        // Warps on a multiprocessor, which sets the registers that a thread may have.
        Knob::new("single_resident_warps", 16, [12, 16, 24]),
        Knob::new("resident_warps", 16, [12, 16, 20]),
        // Words of each of its rows that a lane keeps in flight: with up to four columns, and with more.
        Knob::new("single_words_ahead", 32, [16, 32, 48]),
        Knob::new("words_ahead", 32, [16, 32]),
        Knob::new("wide_words_ahead", 16, [16, 32]),
        // Columns (routes times planes) that share one decoding of an expert.
        Knob::new("group_columns", if plain { 4 } else { 8 }, [2, 4, 8]),
        // Tasks that a block of a batch's kernels runs in turn.
        Knob::new("up_tasks", 1, [1, 2, 4]),
        Knob::new("down_tasks", 1, [1, 2, 4]),
        // Whether a warp asks L2 for what it will load next.
        Knob::new("prefetch_next", 0, [0, 1]),
        // When one token's first kernel asks L2 for the down matrix: never, before its products, or after.
        Knob::new("prefetch_down", 2, [0, 1, 2]),
        // What a load of weights brings to L2: its own sectors, 128 bytes or 256.
        Knob::new("load_hint", 0, [0, 1, 2]),
        Knob::new("feeds", 4, [2, 4]),
    ]
}

/// Gate and up run as one matrix of alternating tiles where they decode alike and share their input.
fn is_fused(layer: &LayerSpec) -> bool {
    layer.gate.as_ref() == Some(&layer.up) && !layer.up.permuted
}

/// The activations that four tiles of gate and up give.
fn channels(layer: &LayerSpec) -> usize {
    WARP_TILES * TILE_ROWS / if is_fused(layer) { 2 } else { 1 }
}

/// How a kernel's block is made of warps.
#[derive(Serialize)]
struct Teams {
    teams: usize,
    /// Warps in a team.
    split: usize,
    threads: usize,
    /// Blocks that a multiprocessor must hold.
    resident: usize,
    ahead: usize,
    wide_ahead: usize,
}

#[derive(Serialize)]
struct Context {
    title: String,
    target: Target,
    constants: Vec<String>,
    arguments: String,
    activation: String,
    matrices: Vec<Matrix>,
    /// The matrices that multiply x.
    passes: Vec<&'static str>,
    single_up: Teams,
    single_down: Teams,
    up: Teams,
    down: Teams,
    sum_threads: u32,
    load_hint: &'static str,
}

/// The matrices that multiply x, and the bytes of one input quantized for all of them.
fn passes(layer: &LayerSpec, record: &RecordLayout, planes: usize) -> (Vec<Matrix>, usize) {
    let places = match &record.gate {
        Some(gate) if is_fused(layer) => vec![("GateUp", gate, Some(&record.up))],
        Some(gate) => vec![("Gate", gate, None), ("Up", &record.up, None)],
        None => vec![("Up", &record.up, None)],
    };
    let (mut matrices, mut input_offset) = (Vec::new(), 0);
    for (name, layout, partner) in places {
        let matrix = Matrix::new(&Place { name, layout, partner, is_up: name == "Up", input_offset });
        input_offset += layout.blocks() * planes * matrix.column_bytes;
        matrices.push(matrix);
    }
    (matrices, input_offset)
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    let (layer, knobs) = (&key.problem.layer, knobs(key));
    let knob = |name, least: i64, most: i64| schedule.value(&knobs, name).clamp(least, most) as usize;
    let target = Target::parse(&key.target).map_err(|error| Error::Input(error.to_string()))?;
    let record = RecordLayout::new(layer);
    let planes = if key.problem.precision == Precision::Precise { 2 } else { 1 };
    let group_tokens = knob("group_columns", 2, 8).next_power_of_two() / planes;

    let (mut matrices, input_bytes) = passes(layer, &record, planes);
    let down = Matrix::new(&Place { name: "Down", layout: &record.down, partner: None, is_up: false, input_offset: 0 });
    let up_column = matrices.iter().map(|matrix| matrix.column_bytes).max().unwrap_or(0);
    let up_grids: usize = matrices.iter().map(|matrix| matrix.grid_bytes).sum();

    // A warp's shared memory is its inputs and, for each column, two results a lane.
    let fitting =
        |grids, column, inputs, tokens| (SHARED_BYTES - grids) / (planes * (inputs * column + tokens * 8 * WARP));
    let shape = |single: bool, teams: usize, warps: usize, blocks: usize| {
        let teams = teams.min(warps);
        // No more rounds than these warps need, and no more warps than those rounds need.
        let split = blocks.div_ceil(blocks.div_ceil(warps / teams));
        let resident = knob(if single { "single_resident_warps" } else { "resident_warps" }, 1, 32) / (teams * split);
        let ahead = knob(if single { "single_words_ahead" } else { "words_ahead" }, 1, 64);
        let wide_ahead = knob("wide_words_ahead", 1, 64);
        Teams { teams, split, threads: teams * split * WARP, resident: resident.clamp(1, 16), ahead, wide_ahead }
    };
    let warps = |name, fitting: usize| knob(name, 1, 16).min(fitting);
    let (up_blocks, down_blocks) = (record.up.blocks(), record.down.blocks());
    let single_up = shape(true, 1, warps("single_up_warps", fitting(up_grids, up_column, 1, 1)), up_blocks);
    let single_down_warps = warps("single_down_warps", fitting(down.grid_bytes, down.column_bytes, WARP_TILES, 1));
    let single_down = shape(true, layer.top_k.div_ceil(WARP_TILES), single_down_warps, down_blocks);
    let batch = |name, grids, column, blocks| {
        shape(false, 1, warps(name, fitting(grids, column, group_tokens, group_tokens)), blocks)
    };
    let up = batch("up_warps", up_grids, up_column, up_blocks);
    let batch_down = batch("down_warps", down.grid_bytes, down.column_bytes, down_blocks);

    let up_tasks = layer.intermediate.div_ceil(channels(layer));
    let down_tasks = record.down.tiles().div_ceil(WARP_TILES);
    let launch = |blocks: usize, teams: &Teams| Shape { blocks: blocks as u32, threads: teams.threads as u32 };
    let plan = DecodePlan {
        single_up: launch(up_tasks, &single_up),
        single_down: launch(record.down.tiles(), &single_down),
        up: launch(up_tasks.div_ceil(knob("up_tasks", 1, 64)), &up),
        down: launch(down_tasks.div_ceil(knob("down_tasks", 1, 64)), &batch_down),
        group_tokens,
        input_per_route: layer.weight_on_input || layer.up.permuted || layer.gate.iter().any(|gate| gate.permuted),
        input_bytes,
        hidden_bytes: down_blocks * planes * down.column_bytes,
    };

    let prefetched = (record.down.tiles() * record.down.tile_stride).min(PREFETCHED_BYTES / layer.top_k);
    let numbers = [
        ("HIDDEN", layer.hidden),
        ("INTERMEDIATE", layer.intermediate),
        ("RECORD_BYTES", record.bytes),
        ("TILE_ROWS", TILE_ROWS),
        ("LINE_BYTES", LINE_BYTES),
        ("BLOCK", BLOCK),
        ("GRANULES", BLOCK / GRANULE),
        ("PLANES", planes),
        ("CHANNELS", channels(layer)),
        ("UP_COLUMN_BYTES", up_column),
        ("INPUT_BYTES", input_bytes),
        ("GROUP_TOKENS", group_tokens),
        ("GROUP_WORDS", GROUP_WORDS),
        ("MOST_ROUTES", MOST_ROUTES),
        ("MOST_TOP_K", limits::TOP_K),
        ("FAULT_BAD_ID", FAULT_BAD_ID as usize),
        ("UP_TASKS", knob("up_tasks", 1, 64)),
        ("DOWN_TASKS", knob("down_tasks", 1, 64)),
        ("FEEDS", knob("feeds", 1, 8)),
        ("PREFETCH", knob("prefetch_next", 0, 1)),
        ("PREFETCH_DOWN", knob("prefetch_down", 0, 2)),
        ("DOWN_SHARE_BYTES", prefetched.div_ceil(up_tasks).next_multiple_of(LINE_BYTES)),
    ];
    let flags = [
        ("GATED", layer.gate.is_some()),
        ("WEIGHT_ON_INPUT", layer.weight_on_input),
        ("INPUT_PER_ROUTE", plan.input_per_route),
    ];
    let numbers = numbers.iter().map(|(name, value)| format!("u32 {name} = {value}"));
    let constants = numbers.chain(flags.iter().map(|(name, value)| format!("bool {name} = {value}"))).collect();
    let passes = matrices.iter().map(|matrix| matrix.name).collect();
    matrices.push(down);
    let context = Context {
        title: key.name(),
        target,
        constants,
        arguments: DecodeArguments::c_definition(),
        activation: print::activation(layer.activation),
        matrices,
        passes,
        single_up,
        single_down,
        up,
        down: batch_down,
        sum_threads: SUM_THREADS,
        load_hint: ["", ".L2::128B", ".L2::256B"][knob("load_hint", 0, 2)],
    };
    Ok(Generated::new(render("gpu/decode.cu.tera", &context)?, &plan))
}
