//! Dedup and the expert kernels for few tokens; see `docs/gpu-kernels.md`.

mod matrix;
mod teams;

use ftgen_core::abi::FAULT_BAD_ID;
use ftgen_core::abi::KernelStruct;
use ftgen_core::abi::decode::{DecodeArguments, DecodePlan, GROUP_WORDS, Grouping, MOST_ROUTES, SUM_THREADS};
use ftgen_core::target::Target;
use ftgen_formats::{BLOCK, Codes, Float, LINE_BYTES, LayerSpec, RecordLayout, Role, TILE_ROWS, limits};
use serde::Serialize;

use self::matrix::{Matrix, Place};
use self::teams::{BlockPlan, CACHE_LINE, PiecedMatrix, WARP_TILES, WantedBlock};
use super::print;
use crate::schedule::Choices;
use crate::{Generated, Key, Knob, Result, Schedule, render, rest};

/// Warps that fill a large card once. One token's kernels are fastest when all their blocks run at the same time.
const CARD_WARPS: usize = 1600;
/// What such a card reads in some 15 µs.
const SHORT_STEP_BYTES: usize = 48 << 20;

pub fn knobs(key: &Key) -> Vec<Knob> {
    // Data-centre cards have the shared memory for deep rings, and the bandwidth that needs them.
    let multiprocessors = Target::parse(&key.target).ok().and_then(|target| target.row().data_centre);
    let (layer, large) = (&key.problem.layer, multiprocessors.is_some());
    let up_tasks = layer.intermediate.div_ceil(channels(layer));
    let up_blocks = up_tasks * layer.top_k;
    let single_down_warps = CARD_WARPS / (layer.hidden / TILE_ROWS);
    let (codes, small) = (layer.up.format.codes, large && has_small_down(layer));
    // (Words of each row in a piece, pieces in flight), by the words of a granule. A small layer has one block to a
    // multiprocessor, which must ask for much at once.
    let (single_up_words, single_stages) = match codes.words() {
        _ if !large => (16, 1),
        8.. if small => (32, 2),
        9.. => (16, 4),
        _ => (16, 2),
    };
    // Two of these blocks on a multiprocessor must be lean, to leave room for the down kernel's early start.
    let paired = multiprocessors.is_some_and(|count| up_blocks.div_ceil(count) == 2) && codes.words() <= 4;
    let single_up_warps = (CARD_WARPS / up_blocks).clamp(2, if paired { 6 } else { 16 });
    // Four-bit codes have so much arithmetic that a warp must have a second piece on its way meanwhile. With mins, the
    // pieces' own cost outweighs that.
    let is_four_bits = codes.words() == 4;
    let (piece_words, stages) = match codes.words() {
        _ if !large => (16, 1),
        _ if is_four_bits && layer.up.format.field(Role::Min).is_none() => (16, 2),
        9.. => (16, 3),
        _ => (32, 1),
    };
    // Wide rows read faster in long runs. The narrowest have too little work between a large block's barriers.
    let warps = match layer.source_bytes() * 8 / (layer.matrices().count() * layer.hidden * layer.intermediate) {
        ..2 => 2,
        16.. if large => 8,
        _ => 4,
    };
    // Two launches fewer outweigh a slower rate, and the experts that tokens share, only while a step is short.
    let single_tokens = if large { (SHORT_STEP_BYTES / (layer.top_k * layer.source_bytes())).clamp(1, 3) } else { 1 };
    // Fewer warps make a block live longer, and so start less often. That pays if the blocks fill the card many times.
    let has_many_blocks = large && is_four_bits && layer.experts * up_tasks >= 4096;
    vec![
        // By kernel: the most warps in a block, the words of each row in a piece, and a warp's pieces in flight.
        Knob::new("single_up_warps", single_up_warps as i64, [4, 6, 8, 12]),
        Knob::new("single_up_words", single_up_words, [8, 16, 32]),
        Knob::new("single_up_stages", if paired { 1 } else { single_stages }, [1, 2, 3, 4]),
        Knob::new("single_down_warps", single_down_warps.clamp(2, 16) as i64, [4, 8, 12]),
        Knob::new("single_down_words", if small { 32 } else { 16 }, [16, 32]),
        Knob::new("single_down_stages", single_stages, [2, 3, 4]),
        // The most tokens that those kernels take, one by one.
        Knob::new("single_tokens", single_tokens as i64, [1, 2, 3, 4]),
        Knob::new("up_warps", warps, [2, 4, 8]),
        Knob::new("down_warps", warps, [2, 4, 8]),
        // Wide groups have no more than this many, in a matrix whose blocks they share evenly.
        Knob::new("wide_warps", if has_many_blocks { 2 } else { 8 }, [2, 8]),
        Knob::new("piece_words", piece_words, [16, 32]),
        Knob::new("stages", stages, [1, 2, 3]),
        // Wide groups take over when a batch has more than this many columns (routes times planes) for each expert.
        Knob::new("wide_above", if has_many_blocks { 1 } else { 2 }, [0, 1, 2, 4]),
        // The warps of narrow groups that share a multiprocessor's registers.
        Knob::new("narrow_warps", if codes.words() < 4 { 16 } else { 12 }, [12, 16, 20]),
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

/// Whether one token's down kernel needs so few warps that each may have all the registers it can.
fn has_small_down(layer: &LayerSpec) -> bool {
    layer.top_k.div_ceil(WARP_TILES) * layer.intermediate.div_ceil(BLOCK) <= 4 && layer.hidden <= 2048
}

/// A batch's kernels for one size of group.
#[derive(Serialize)]
struct GroupKernels {
    team: &'static str,
    suffix: &'static str,
    /// The numbers of routes that they have code for.
    widths: Vec<usize>,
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
    cuts: Vec<PiecedMatrix>,
    teams: Vec<BlockPlan>,
    groupings: [GroupKernels; 2],
    sum_threads: u32,
}

/// The matrices that multiply x, and then the down matrix.
fn matrices(layer: &LayerSpec, record: &RecordLayout) -> Vec<Matrix> {
    let mut places = match &record.gate {
        Some(gate) if is_fused(layer) => vec![("GateUp", gate, Some(&record.up))],
        Some(gate) => vec![("Gate", gate, None), ("Up", &record.up, None)],
        None => vec![("Up", &record.up, None)],
    };
    places.push(("Down", &record.down, None));
    let matrix = |(name, layout, partner)| Matrix::new(&Place { name, layout, partner, is_up: name == "Up" });
    places.into_iter().map(matrix).collect()
}

fn groupings(layer: &LayerSpec, planes: usize) -> [GroupKernels; 2] {
    // f32 weights have no tensor-core path, so each column costs its full arithmetic and its code.
    let plain = layer.matrices().any(|(_, matrix)| matrix.format.codes == Codes::Float(Float::F32));
    let (narrow, wide): (&[usize], &[usize]) = if plain { (&[2], &[4]) } else { (&[1, 4], &[2, 4, 8]) };
    [("Narrow", "", narrow), ("Wide", "_wide", wide)].map(|(team, suffix, columns)| GroupKernels {
        team,
        suffix,
        widths: columns.iter().map(|columns| columns.div_ceil(planes)).collect(),
    })
}

pub fn generate(key: &Key, schedule: &Schedule) -> Result<Generated> {
    let (layer, choices) = (&key.problem.layer, Choices::new(knobs(key), schedule));
    let target = Target::parse(&key.target)?;
    let record = RecordLayout::new(layer);
    let planes = key.problem.precision.planes();
    let (matrices, groupings) = (matrices(layer, &record), groupings(layer, planes));
    let (passes, down) = matrices.split_at(matrices.len() - 1);

    let has_rest =
        layer.gate.iter().chain([&layer.up]).any(|matrix| rest::is_kept(&matrix.format, key.problem.precision));
    let rests = usize::from(has_rest);
    let cut = |prefix, matrices, words, planes| {
        choices.within(words, 1..=32).map(|words| PiecedMatrix::all(prefix, matrices, words, planes))
    };
    let (single_up, _) = cut("Single", passes, "single_up_words", planes)?;
    let (single_down, single_hidden_bytes) = cut("Single", down, "single_down_words", planes)?;
    let (batch_up, plane_bytes) = cut("Batch", passes, "piece_words", planes + rests)?;
    let (batch_down, hidden_bytes) = cut("Batch", down, "piece_words", planes)?;
    // A word of the marks, in room that keeps the next input aligned.
    let input_bytes = plane_bytes + 16 * rests;

    // What a block may have, less room for an epilogue's rows.
    let epilogue_bytes = (5 << 10) + rests * 16 * channels(layer) * size_of::<f32>();
    let shared_bytes = (if target.row().data_centre.is_some() { 160 } else { 64 } << 10) - epilogue_bytes;
    let wanted = |cuts, warps, stages| {
        let (warps, stages) = (choices.within(warps, 1..=16)?, choices.within(stages, 1..=8)?);
        Result::<_>::Ok(WantedBlock {
            cuts,
            planes,
            tokens: 1,
            copies: 0,
            teams: 1,
            warps,
            stages,
            resident_warps: 16,
            early: false,
        })
    };
    // Decoding early pays where kernels overlap, and takes 16 registers a granule.
    let (small, granules) = (has_small_down(layer), single_down[0].granules);
    let early = target.row().overlaps_launches && !layer.down.format.is_float() && (small || granules <= 4);
    let single_down_wanted = WantedBlock {
        copies: WARP_TILES,
        teams: layer.top_k.div_ceil(WARP_TILES),
        resident_warps: if small { 8 } else { 12 },
        early,
        ..wanted(&single_down, "single_down_warps", "single_down_stages")?
    };
    let single_up_wanted =
        WantedBlock { tokens: 1 + rests, ..wanted(&single_up, "single_up_warps", "single_up_stages")? };
    let mut teams = vec![
        single_up_wanted.within(shared_bytes, "SingleUp".into()),
        single_down_wanted.within(shared_bytes, "SingleDown".into()),
    ];
    let (up_tasks, down_tasks) =
        (layer.intermediate.div_ceil(channels(layer)), record.down.tiles().div_ceil(WARP_TILES));
    let (up_wanted, down_wanted) =
        (wanted(&batch_up, "up_warps", "stages")?, wanted(&batch_down, "down_warps", "stages")?);
    let mut grouping = |kernels: &GroupKernels, most_warps: Option<usize>, resident_warps| {
        let tokens = kernels.widths[kernels.widths.len() - 1];
        let [up, down] = [("Up", &up_wanted), ("Down", &down_wanted)].map(|(name, wanted)| {
            let even_share = most_warps.filter(|&warps| wanted.cuts[0].blocks.is_multiple_of(warps));
            let warps = even_share.map_or(wanted.warps, |warps| warps.min(wanted.warps));
            let wanted = WantedBlock { tokens, copies: tokens, warps, resident_warps, ..*wanted };
            wanted.within(shared_bytes, format!("{}{name}", kernels.team))
        });
        let grouping = Grouping { tokens, up: up.launch(up_tasks), down: down.launch(down_tasks) };
        teams.extend([up, down]);
        grouping
    };
    let plan = DecodePlan {
        groupings: [
            grouping(&groupings[0], None, choices.within("narrow_warps", 1..=32)?),
            grouping(&groupings[1], Some(choices.within("wide_warps", 1..=16)?), 12),
        ],
        single_up: teams[0].launch(up_tasks),
        single_down: teams[1].launch(record.down.tiles()),
        single_tokens: choices.within("single_tokens", 1..=64)?,
        narrow_routes: layer.experts * choices.within("wide_above", 0..=1 << 16)? / planes,
        input_per_route: layer.weight_on_input || layer.up.permuted || layer.gate.iter().any(|gate| gate.permuted),
        input_bytes,
        hidden_bytes: hidden_bytes.max(single_hidden_bytes),
    };

    let numbers = [
        ("HIDDEN", layer.hidden),
        ("INTERMEDIATE", layer.intermediate),
        ("RECORD_BYTES", record.bytes),
        ("TILE_ROWS", TILE_ROWS),
        ("LINE_BYTES", LINE_BYTES),
        ("CACHE_LINE", CACHE_LINE),
        ("BLOCK", BLOCK),
        ("PLANES", planes),
        ("SMALL_CODE", rest::SMALL_CODE),
        ("COARSE_FROM", rest::COARSE_FROM),
        ("CHANNELS", channels(layer)),
        ("INPUT_BYTES", input_bytes),
        ("GROUP_WORDS", GROUP_WORDS),
        ("MOST_ROUTES", MOST_ROUTES),
        ("MOST_TOP_K", limits::TOP_K),
        ("FAULT_BAD_ID", FAULT_BAD_ID as usize),
    ];
    let flags = [
        ("GATED", layer.gate.is_some()),
        ("HAS_REST", has_rest),
        ("WEIGHT_ON_INPUT", layer.weight_on_input),
        ("INPUT_PER_ROUTE", plan.input_per_route),
    ];
    let numbers = numbers.iter().map(|(name, value)| format!("u32 {name} = {value}"));
    let constants = numbers.chain(flags.iter().map(|(name, value)| format!("bool {name} = {value}"))).collect();
    let context = Context {
        title: key.name(),
        target,
        constants,
        arguments: DecodeArguments::c_definition(),
        activation: print::activation(layer.activation),
        passes: passes.iter().map(|matrix| matrix.name).collect(),
        cuts: [single_up, single_down, batch_up, batch_down].concat(),
        matrices,
        groupings,
        teams,
        sum_threads: SUM_THREADS,
    };
    Ok(Generated::new(render("gpu/decode.cu.tera", &context)?, &plan))
}
