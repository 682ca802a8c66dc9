//! The many spellings of tensors' names.

use ftgen_formats::Projection;

use crate::Result;
use crate::error::error;

/// The projections that a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holds {
    Gate,
    Up,
    Down,
    GateAndUp,
}
use Holds::{Down, Gate, GateAndUp, Up};

impl Holds {
    pub const ALL: [Self; 4] = [Gate, Up, Down, GateAndUp];
}

impl From<Projection> for Holds {
    fn from(projection: Projection) -> Self {
        [Gate, Up, Down][projection as usize]
    }
}

/// What an expert tensor's name says.
#[derive(Debug, PartialEq)]
pub(crate) struct Place<'a> {
    /// `None` if the tensor stacks all experts.
    pub expert: Option<usize>,
    pub holds: Holds,
    /// `weight`, `weight_scale`, `bias`, ...
    pub suffix: &'a str,
}

/// Words that may precede `layers` in the main stack. Draft layers and vision towers have others.
const STACK_WORDS: [&str; 7] = ["model", "language_model", "backbone", "transformer", "thinker", "llm", "decoder"];

/// One writer's names for the matrices. A name comes before those that it begins with.
type Stems = &'static [(&'static str, Holds)];

const PROJECTIONS: Stems = &[("gate_up_proj", GateAndUp), ("gate_proj", Gate), ("up_proj", Up), ("down_proj", Down)];
const NUMBERED: Stems = &[("w13", GateAndUp), ("w1", Gate), ("w3", Up), ("w2", Down)];
const ARIA: Stems = &[("fc1", GateAndUp), ("fc2", Down)];
const MLX_UNGATED: Stems = &[("fc1", Up), ("fc2", Down)];
const GRANITE: Stems = &[("input_linear", GateAndUp), ("output_linear", Down)];
const GGUF: Stems = &[("ffn_gate_up", GateAndUp), ("ffn_gate", Gate), ("ffn_up", Up), ("ffn_down", Down)];

/// Modules that hold nothing but routed experts, within a layer or one of its blocks.
const HOLDERS: &[(&str, &[Stems])] = &[
    ("experts.switch_glu.", &[PROJECTIONS]),
    ("experts.", &[PROJECTIONS, NUMBERED, ARIA]),
    ("switch_mlp.", &[PROJECTIONS, MLX_UNGATED]),
];
/// Blocks in which stacked experts lie beside the router.
const OPEN_BLOCKS: &[(&str, Stems)] = &[("block_sparse_moe.", GRANITE), ("moe.", PROJECTIONS)];
/// Ollama's name for `ffn_down_exps.scale`.
const OLLAMA_SCALE: &str = "ffn_gate_inp.per_expert_scale";

/// How the names begin, within an expert block, of what the engine computes: routers, shared experts, and the projections
/// and norms around the experts.
const ENGINE_S_PARTS: &[&str] = &[
    "gate.",
    "router",
    "e_score_correction_bias",
    "expert_bias",
    "moe_statics.",
    "shared_",
    "share_expert",
    "routed_expert_",
    "fc1_latent_proj",
    "fc2_latent_proj",
    "post_mlp_layernorm.",
    "experts.e_score_correction_bias",
];
const ENGINE_S_GGUF_PARTS: &[&str] = &[
    "ffn_gate_inp.weight",
    "ffn_gate_inp.bias",
    "ffn_gate_inp.scale",
    "ffn_gate_inp.input_scale",
    "ffn_gate_inp_shexp.",
    "ffn_gate_shexp.",
    "ffn_up_shexp.",
    "ffn_gate_up_shexp.",
    "ffn_down_shexp.",
    "ffn_gate_chexps.",
    "ffn_up_chexps.",
    "ffn_down_chexps.",
    "exp_probs_b",
    "ffn_norm_exps.",
    "ffn_exp_embd.",
    "ffn_pre_exp_norm.",
];

/// The number of the main stack's layer that a tensor belongs to, and the rest of its name.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let numbered = name.strip_prefix("blk.").or_else(|| {
        // transformers saves Kimi-K2.5 with `blocks`.
        let (stack, numbered) = name.split_once("layers.").or_else(|| name.split_once("blocks."))?;
        stack.split_terminator('.').all(|word| STACK_WORDS.contains(&word)).then_some(numbered)
    })?;
    split_number(numbered)
}

/// Whether a tensor lies in the same block as an expert's and, if so, whether it is known to be the engine's. Both names
/// are without their layer.
pub(crate) fn is_the_engine_s(name: &str, expert_s: &str) -> Option<bool> {
    let ((word, rest), (block, _)) = (name.split_once('.')?, expert_s.split_once('.')?);
    if split_stem(expert_s, GGUF).is_some() {
        let is_inside = word == "ffn_gate_inp" || (word.contains("exp") && !word.starts_with("attn_"));
        return is_inside.then(|| ENGINE_S_GGUF_PARTS.iter().any(|part| name.starts_with(part)));
    }
    (word == block).then(|| ENGINE_S_PARTS.iter().any(|part| rest.starts_with(part)))
}

/// With `*` for each number.
pub(crate) fn pattern_of(name: &str) -> String {
    name.split('.').map(|word| if word.parse::<usize>().is_ok() { "*" } else { word }).collect::<Vec<_>>().join(".")
}

/// The name of another matrix, in the spelling of an expert tensor's. `experts` has that tensor's number and the
/// other's, unless they are stacked.
pub(crate) fn sibling_name(name: &str, experts: Option<(usize, usize)>, projection: Projection) -> String {
    let Some((_, rest)) = split_layer(name) else { return name.to_owned() };
    let (layer, mut rest) = (&name[..name.len() - rest.len()], rest.to_owned());
    if let Some((own, other)) = experts {
        rest = rest.replacen(&format!(".{own}."), &format!(".{other}."), 1);
    }
    for stems in [PROJECTIONS, NUMBERED, GRANITE, GGUF] {
        let stem_for = |wanted| stems.iter().find(|(_, holds)| *holds == wanted);
        let own = stems.iter().find(|(stem, _)| rest.contains(stem));
        // Stacked safetensors merge gate and up, unless one of the two stands beside.
        let merged = experts.is_none() && own.is_some_and(|own| own.0 == "down_proj") && projection != Projection::Down;
        let other = stem_for(projection.into()).filter(|_| !merged).or(stem_for(GateAndUp));
        if let Some(((own, _), (other, _))) = own.zip(other) {
            return format!("{layer}{}", rest.replacen(own, other, 1));
        }
    }
    format!("{layer}{rest}")
}

fn split_number(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

fn split_stem(name: &str, stems: Stems) -> Option<(Holds, &str)> {
    stems.iter().find_map(|&(stem, holds)| Some((holds, name.strip_prefix(stem)?)))
}

/// What follows a module that holds routed experts, and the stems that may come there.
pub(crate) fn split_holder(name: &str) -> Option<(&str, &'static [Stems])> {
    let places = [Some(name), name.split_once('.').map(|(_block, rest)| rest)];
    let inside = |place: &str| HOLDERS.iter().find(|(holder, _)| place.starts_with(holder));
    places.into_iter().flatten().find_map(|place| inside(place).map(|&(holder, stems)| (&place[holder.len()..], stems)))
}

impl<'a> Place<'a> {
    /// Reads what follows a layer's number. `None` for routers, shared experts and all else that is the engine's; an
    /// error for a tensor of the routed experts that has no known part in them.
    pub fn of(name: &'a str) -> Result<Option<Self>> {
        if name == OLLAMA_SCALE {
            return Ok(Some(Self { expert: None, holds: Down, suffix: "scale" }));
        }
        if let Some((holds, rest)) = split_stem(name, GGUF) {
            let stacked = || rest.strip_prefix("_exps.").map(|suffix| Self { expert: None, holds, suffix });
            let single = split_number(rest.strip_prefix('.').unwrap_or_default());
            return Ok(single.map(|(expert, suffix)| Self { expert: Some(expert), holds, suffix }).or_else(stacked));
        }
        let Some((rest, writers)) = split_holder(name) else {
            return Ok(OPEN_BLOCKS
                .iter()
                .find_map(|(block, stems)| Self::with_stem(name.strip_prefix(block)?, None, stems)));
        };
        // Laguna keeps its router's bias there.
        if rest == "e_score_correction_bias" {
            return Ok(None);
        }
        let (expert, rest) = split_number(rest).map_or((None, rest), |(expert, rest)| (Some(expert), rest));
        let unknown =
            || error!(Unsupported, "it belongs to the routed experts, but ftgen does not know its part in them");
        writers.iter().find_map(|stems| Self::with_stem(rest, expert, stems)).map(Some).ok_or_else(unknown)
    }

    fn with_stem(name: &'a str, expert: Option<usize>, stems: Stems) -> Option<Self> {
        let (holds, rest) = split_stem(name, stems)?;
        let suffix = if rest.is_empty() { "weight" } else { rest.strip_prefix(['.', '_'])? };
        Some(Self { expert, holds, suffix })
    }
}
