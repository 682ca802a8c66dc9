//! Tensors as every container describes them.

use std::sync::Arc;

use ftgen_formats::{Float, GgmlType};

use crate::file::Data;

/// A tensor whose bytes are known to lie within its file, unless its kind is [`Kind::Other`].
#[derive(Clone)]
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
