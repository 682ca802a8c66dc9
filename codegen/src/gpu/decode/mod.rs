//! Dedup and the expert kernels for few tokens; see `docs/gpu-kernels.md`.

mod matrix;

use ftgen_formats::{BLOCK, Codes, Float, LINE_BYTES, LayerSpec, RecordLayout, TILE_ROWS, limits};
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
/// Warps that fill a large card once. One token's kernels are fastest when all their blocks run at the same time.
const CARD_WARPS: usize = 1600;

/// Data-centre cards have the shared memory for deep rings, and the bandwidth that needs them.
fn has_large_shared_memory(key: &Key) -> bool {
    Target::parse(&key.target).is_ok_and(|target| matches!(target.sm, 80 | 90 | 100..=103))
}

pub fn knobs(key: &Key) -> Vec<Knob> {
    let layer = &key.problem.layer;
    let single_up_warps = CARD_WARPS / (layer.intermediate.div_ceil(channels(layer)) * layer.top_k);
    let single_down_warps = CARD_WARPS / (layer.hidden / TILE_ROWS);
    // f32 weights have no tensor-core path, so each column costs its full arithmetic.
    let plain = layer.matrices().any(|(_, matrix)| matrix.format.codes == Codes::Float(Float::F32));
    let stages = if has_large_shared_memory(key) { 2 } else { 1 };
    vec![
        // The most warps in a block, by kernel.
        Knob::new("single_up_warps", single_up_warps.clamp(2, 16) as i64, [2, 4, 8, 12]),
        Knob::new("single_down_warps", single_down_warps.clamp(2, 16) as i64, [4, 6, 8, 12]),
        Knob::new("up_warps", 4, [2, 4, 8]),
        Knob::new("down_warps", 4, [1, 2, 4]),
        // Words of each row in a piece, and the pieces that a warp keeps in flight.
        Knob::new("piece_words", 16, [8, 16, 32]),
        Knob::new("single_up_stages", stages, [1, 2, 4]),
        Knob::new("single_down_stages", stages, [1, 2, 4]),
        Knob::new("stages", stages, [1, 2, 3]),
        // Warps on a multiprocessor, which sets the registers that a thread may have.
        Knob::new("resident_warps", 12, [12, 16]),
        Knob::new("single_up_resident", 16, [12, 16]),
        Knob::new("single_down_resident", 12, [12, 16]),
        Knob::new("early", 0, [0, 1]),
        Knob::new("prefetch", 0, [0, 1]),
        Knob::new("dot_shift", 0, [0, 1]),
        Knob::new("warm_up", 1, [0, 1]),
        Knob::new("down_trigger", 0, [0, 1, 2]),
        // Columns (routes times planes) that share one decoding of an expert.
        Knob::new("group_columns", if plain { 4 } else { 8 }, [4, 8]),
        // Tasks that a block of a batch's kernels runs in turn.
        Knob::new("up_tasks", 1, [1, 2]),
        Knob::new("down_tasks", 1, [1, 2, 4]),
        Knob::new("few_routes", 64, [0, 64]),
        Knob::new("groups_first", 0, [0, 1]),
        Knob::new("trigger", 1, [0, 1, 2]),
        // What a load of weights brings to L2: its own sectors, 128 bytes or 256.
        Knob::new("load_hint", 2, [0, 1, 2]),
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

/// How a kernel's block is made of warps, and what shared memory each has.
#[derive(Serialize)]
struct Teams {
    name: &'static str,
    teams: usize,
    /// Warps in a team.
    split: usize,
    stages: usize,
    /// Blocks that a multiprocessor's registers must hold.
    resident: usize,
    result_bytes: usize,
    warp_bytes: usize,
    early: bool,
    prefetch: bool,
}

/// What a kernel multiplies, and the block that it would like.
struct Wish<'a> {
    name: &'static str,
    matrices: &'a [Matrix],
    planes: usize,
    tokens: usize,
    /// Inputs that are copied with each piece. With none, a warp quantizes a block of its own.
    copies: usize,
    teams: usize,
    warps: usize,
    stages: usize,
}

impl Wish<'_> {
    fn within(&self, shared_bytes: usize, resident_warps: usize) -> Teams {
        let Self { name, matrices, planes, copies, .. } = *self;
        let room = shared_bytes - matrices.iter().map(|matrix| matrix.grid_bytes).sum::<usize>();
        let result_bytes = self.tokens * planes * WARP * size_of::<[f32; 2]>();
        let bytes = |stages: usize| {
            let own = |matrix: &Matrix| if copies == 0 { matrix.pieces * planes * matrix.column_bytes } else { 0 };
            let stage = |matrix: &Matrix| WARP_TILES * matrix.slot_bytes + copies * planes * matrix.column_bytes;
            matrices.iter().map(|matrix| result_bytes + own(matrix) + stages * stage(matrix)).fold(0, usize::max)
        };
        let warps = self.warps.min(room / bytes(1));
        let (teams, blocks) = (self.teams.min(warps), matrices[0].blocks);
        // No more rounds than these warps need, and no more warps than those rounds need.
        let rounds = blocks.div_ceil(warps / teams);
        let split = blocks.div_ceil(rounds);
        let pieces = rounds * matrices.iter().map(|matrix| matrix.pieces).fold(1, usize::max);
        let fits = |&stages: &usize| teams * split * bytes(stages) <= room;
        let stages = (1..=self.stages.min(pieces)).rfind(fits).unwrap_or(1);
        let resident = (resident_warps / (teams * split)).clamp(1, 16);
        Teams {
            name,
            teams,
            split,
            stages,
            resident,
            result_bytes,
            warp_bytes: bytes(stages),
            early: false,
            prefetch: false,
        }
    }
}

impl Teams {
    fn launch(&self, blocks: usize) -> Shape {
        let warps = self.teams * self.split;
        Shape { blocks: blocks as u32, threads: (warps * WARP) as u32, shared_bytes: (warps * self.warp_bytes) as u32 }
    }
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
    teams: [Teams; 4],
    sum_threads: u32,
    load_hint: &'static str,
}

/// The matrices that multiply x, and the bytes of one input quantized for all of them.
fn passes(layer: &LayerSpec, record: &RecordLayout, planes: usize, piece_words: usize) -> (Vec<Matrix>, usize) {
    let places = match &record.gate {
        Some(gate) if is_fused(layer) => vec![("GateUp", gate, Some(&record.up))],
        Some(gate) => vec![("Gate", gate, None), ("Up", &record.up, None)],
        None => vec![("Up", &record.up, None)],
    };
    let (mut matrices, mut input_offset) = (Vec::new(), 0);
    for (name, layout, partner) in places {
        let matrix = Matrix::new(&Place { name, layout, partner, is_up: name == "Up", input_offset, piece_words });
        input_offset += planes * matrix.input_bytes();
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

    let piece_words = knob("piece_words", 1, 32);
    let (mut matrices, input_bytes) = passes(layer, &record, planes, piece_words);
    let place = Place { name: "Down", layout: &record.down, partner: None, is_up: false, input_offset: 0, piece_words };
    let down = [Matrix::new(&place)];

    let wish = |name, matrices, warps, stages| {
        let (warps, stages) = (knob(warps, 1, 16), knob(stages, 1, 8));
        Wish { name, matrices, planes, tokens: group_tokens, copies: group_tokens, teams: 1, warps, stages }
    };
    let single_down = wish("SingleDown", &down[..], "single_down_warps", "single_down_stages");
    let wishes = [
        Wish { tokens: 1, copies: 0, ..wish("SingleUp", &matrices, "single_up_warps", "single_up_stages") },
        Wish { tokens: 1, copies: WARP_TILES, teams: layer.top_k.div_ceil(WARP_TILES), ..single_down },
        wish("BatchUp", &matrices, "up_warps", "stages"),
        wish("BatchDown", &down, "down_warps", "stages"),
    ];
    // What a block may have, less room for an epilogue's rows.
    let shared_bytes = (if has_large_shared_memory(key) { 160 } else { 64 } - 5) << 10;
    let resident = |name| match name {
        "SingleUp" => knob("single_up_resident", 1, 32),
        "SingleDown" => knob("single_down_resident", 1, 32),
        _ => knob("resident_warps", 1, 32),
    };
    let mut teams = wishes.map(|wish| wish.within(shared_bytes, resident(wish.name)));
    teams[1].early = knob("early", 0, 1) == 1;
    teams[1].prefetch = knob("prefetch", 0, 1) == 1;

    let up_tasks = layer.intermediate.div_ceil(channels(layer));
    let down_tasks = record.down.tiles().div_ceil(WARP_TILES);
    let plan = DecodePlan {
        single_up: teams[0].launch(up_tasks),
        single_down: teams[1].launch(record.down.tiles()),
        up: teams[2].launch(up_tasks.div_ceil(knob("up_tasks", 1, 64))),
        down: teams[3].launch(down_tasks.div_ceil(knob("down_tasks", 1, 64))),
        few_routes: knob("few_routes", 0, 2 * WARP as i64),
        groups_first: knob("groups_first", 0, 1) == 1,
        group_tokens,
        input_per_route: layer.weight_on_input || layer.up.permuted || layer.gate.iter().any(|gate| gate.permuted),
        input_bytes,
        hidden_bytes: planes * down[0].input_bytes(),
    };

    let numbers = [
        ("HIDDEN", layer.hidden),
        ("INTERMEDIATE", layer.intermediate),
        ("RECORD_BYTES", record.bytes),
        ("TILE_ROWS", TILE_ROWS),
        ("LINE_BYTES", LINE_BYTES),
        ("BLOCK", BLOCK),
        ("PLANES", planes),
        ("CHANNELS", channels(layer)),
        ("INPUT_BYTES", input_bytes),
        ("GROUP_TOKENS", group_tokens),
        ("GROUP_WORDS", GROUP_WORDS),
        ("MOST_ROUTES", MOST_ROUTES),
        ("MOST_TOP_K", limits::TOP_K),
        ("FAULT_BAD_ID", FAULT_BAD_ID as usize),
        ("UP_TASKS", knob("up_tasks", 1, 64)),
        ("DOWN_TASKS", knob("down_tasks", 1, 64)),
        ("FEEDS", knob("feeds", 1, 8)),
        ("TRIGGER", knob("trigger", 0, 2)),
        ("DOWN_TRIGGER", knob("down_trigger", 0, 2)),
        ("DOT_SHIFT", knob("dot_shift", 0, 1)),
        ("WARM_UP", knob("warm_up", 0, 1)),
        ("GROUPS_FIRST", knob("groups_first", 0, 1)),
    ];
    let flags = [
        ("GATED", layer.gate.is_some()),
        ("WEIGHT_ON_INPUT", layer.weight_on_input),
        ("INPUT_PER_ROUTE", plan.input_per_route),
    ];
    let numbers = numbers.iter().map(|(name, value)| format!("u32 {name} = {value}"));
    let constants = numbers.chain(flags.iter().map(|(name, value)| format!("bool {name} = {value}"))).collect();
    let passes = matrices.iter().map(|matrix| matrix.name).collect();
    matrices.extend(down);
    let context = Context {
        title: key.name(),
        target,
        constants,
        arguments: DecodeArguments::c_definition(),
        activation: print::activation(layer.activation),
        matrices,
        passes,
        teams,
        sum_threads: SUM_THREADS,
        load_hint: ["", ".L2::128B", ".L2::256B"][knob("load_hint", 0, 2)],
    };
    Ok(Generated::new(render("gpu/decode.cu.tera", &context)?, &plan))
}
