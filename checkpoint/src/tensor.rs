//! Tensors as every container describes them, and their names' many spellings.

use std::sync::Arc;

use ftgen_formats::{Float, GgmlType, Projection};

use crate::Result;
use crate::error::error;
use crate::file::Data;

/// A tensor whose bytes are known to lie within its file, unless its kind is [`Kind::Other`].
pub(crate) struct Tensor {
    pub name: String,
    pub kind: Kind,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub file: Arc<dyn Data>,
    pub offset: u64,
    pub bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Float(Float),
    U8,
    I8,
    I32,
    /// Two E2M1 codes in a byte.
    F4,
    Ggml(&'static GgmlType),
    /// What it is, for a message.
    Other(String),
}

/// The kinds that have a name in safetensors.
const NAMED_KINDS: [(&str, Kind); 11] = [
    ("F32", Kind::Float(Float::F32)),
    ("F16", Kind::Float(Float::F16)),
    ("BF16", Kind::Float(Float::Bf16)),
    ("F8_E4M3", Kind::Float(Float::E4m3)),
    ("F8_E5M2", Kind::Float(Float::E5m2)),
    ("F8_E8M0", Kind::Float(Float::E8m0)),
    ("U8", Kind::U8),
    ("I8", Kind::I8),
    ("I32", Kind::I32),
    ("U32", Kind::I32),
    ("F4", Kind::F4),
];

impl Kind {
    /// By its safetensors name or its ggml name, ignoring case.
    pub fn named(name: &str) -> Self {
        let plain = NAMED_KINDS.into_iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, kind)| kind);
        let blocks = || GgmlType::ALL.iter().find(|kind| kind.format.eq_ignore_ascii_case(name)).map(Self::Ggml);
        plain.or_else(blocks).unwrap_or_else(|| Self::Other(format!("the type {name}")))
    }

    /// The bytes of a tensor; `None` if the kind is unknown, its rows end within a block, or the size overflows.
    pub fn bytes(&self, shape: &[usize]) -> Option<usize> {
        let (values, bytes) = match self {
            Self::Float(float) => (1, float.bits() / 8),
            Self::U8 | Self::I8 => (1, 1),
            Self::I32 => (1, 4),
            Self::F4 => (2, 1),
            Self::Ggml(kind) => (kind.columns, kind.bytes),
            Self::Other(_) => return None,
        };
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
        (count / values).checked_mul(bytes).filter(|_| shape.last().unwrap_or(&1).is_multiple_of(values))
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Float(float) => write!(formatter, "the type {}", format!("{float:?}").to_uppercase()),
            Self::Ggml(kind) => write!(formatter, "the type {}", kind.format.to_uppercase()),
            Self::Other(what) => formatter.write_str(what),
            _ => write!(formatter, "the type {self:?}"),
        }
    }
}

/// The projections that a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holds {
    Gate,
    Up,
    Down,
    GateAndUp,
}

impl Holds {
    pub const ALL: [Self; 4] = [Self::Gate, Self::Up, Self::Down, Self::GateAndUp];
}

impl From<Projection> for Holds {
    fn from(projection: Projection) -> Self {
        [Self::Gate, Self::Up, Self::Down][projection as usize]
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
const STACK_WORDS: [&str; 5] = ["model", "language_model", "backbone", "transformer", "thinker"];

const STEMS: [(&str, Holds); 7] = [
    ("gate_up_proj", Holds::GateAndUp),
    ("gate_proj", Holds::Gate),
    ("up_proj", Holds::Up),
    ("down_proj", Holds::Down),
    ("w1", Holds::Gate),
    ("w3", Holds::Up),
    ("w2", Holds::Down),
];

const GRANITE_STEMS: [(&str, Holds); 2] = [("input_linear", Holds::GateAndUp), ("output_linear", Holds::Down)];

const GGUF_STEMS: [(&str, Holds); 4] =
    [("ffn_gate_up", Holds::GateAndUp), ("ffn_gate", Holds::Gate), ("ffn_up", Holds::Up), ("ffn_down", Holds::Down)];

/// The number of the main stack's layer that a tensor belongs to, and the rest of its name.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let numbered = name.strip_prefix("blk.").or_else(|| {
        // transformers saves Kimi-K2.5 with `blocks`.
        let (stack, numbered) = name.split_once("layers.").or_else(|| name.split_once("blocks."))?;
        stack.split_terminator('.').all(|word| STACK_WORDS.contains(&word)).then_some(numbered)
    })?;
    split_number(numbered)
}

/// The name of another matrix, in the spelling of an expert tensor's. `experts` has that tensor's number and the
/// other's, unless they are stacked.
pub(crate) fn sibling_name(name: &str, experts: Option<(usize, usize)>, projection: Projection) -> String {
    let Some((_, rest)) = split_layer(name) else { return name.to_owned() };
    let (layer, mut rest) = (&name[..name.len() - rest.len()], rest.to_owned());
    if let Some((own, other)) = experts {
        rest = rest.replacen(&format!(".{own}."), &format!(".{other}."), 1);
    }
    for stems in [&STEMS[..4], &STEMS[4..], &GRANITE_STEMS, &GGUF_STEMS] {
        let stem_for = |wanted| stems.iter().find(|(_, holds)| *holds == wanted);
        let own = stems.iter().find(|(stem, _)| rest.contains(stem));
        // Stacked safetensors merge gate and up, unless one of the two stands beside.
        let merged = experts.is_none() && own.is_some_and(|own| own.0 == "down_proj") && projection != Projection::Down;
        let other = stem_for(projection.into()).filter(|_| !merged).or(stem_for(Holds::GateAndUp));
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

fn split_stem<'a>(name: &'a str, stems: &[(&str, Holds)]) -> Option<(Holds, &'a str)> {
    stems.iter().find_map(|&(stem, holds)| Some((holds, name.strip_prefix(stem)?)))
}

impl<'a> Place<'a> {
    /// Reads what follows a layer's number. `None` for routers, shared experts and all else that is the engine's; an
    /// error for a tensor of the routed experts that has no known part in them.
    pub fn of(name: &'a str) -> Result<Option<Self>> {
        if let Some((holds, rest)) = split_stem(name, &GGUF_STEMS) {
            let stacked = || rest.strip_prefix("_exps.").map(|suffix| Self { expert: None, holds, suffix });
            let single = split_number(rest.strip_prefix('.').unwrap_or_default());
            return Ok(single.map(|(expert, suffix)| Self { expert: Some(expert), holds, suffix }).or_else(stacked));
        }
        if let Some(rest) = name.strip_prefix("block_sparse_moe.")
            && let Some(place) = Self::with_stem(rest, None, &GRANITE_STEMS)
        {
            return Ok(Some(place));
        }
        let in_block = || name.split_once('.')?.1.strip_prefix("experts.");
        let Some(rest) = name.strip_prefix("experts.").or_else(in_block) else { return Ok(None) };
        let (expert, rest) = split_number(rest).map_or((None, rest), |(expert, rest)| (Some(expert), rest));
        let unknown =
            || error!(Unsupported, "it belongs to the routed experts, but ftgen does not know its part in them");
        Self::with_stem(rest, expert, &STEMS).map(Some).ok_or_else(unknown)
    }

    fn with_stem(name: &'a str, expert: Option<usize>, stems: &[(&str, Holds)]) -> Option<Self> {
        let (holds, rest) = split_stem(name, stems)?;
        let suffix = if rest.is_empty() { "weight" } else { rest.strip_prefix(['.', '_'])? };
        Some(Self { expert, holds, suffix })
    }
}
