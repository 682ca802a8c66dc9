//! The forms in which kernels read activations.

use ftgen_formats::{GRANULE, LINE_BYTES};
use serde::Serialize;

/// The context of `encode.ll.tera`.
#[derive(Clone, PartialEq, Serialize)]
pub struct Input {
    kind: &'static str,
    /// The function that encodes a granule.
    symbol: String,
    pub granule_bytes: usize,
    pub planes: usize,
    groups: usize,
    /// What the weights' bytes lack of their values.
    pub offset: i32,
    /// Whether a dot product starts as two 16-bit sums: for the first two bytes of each quad, and for the others.
    paired: bool,
}

impl Input {
    /// Each plane of a granule is a `Quantized`, in a cache line of its own.
    pub fn int8(planes: usize, groups: usize, offset: i32, paired: bool) -> Self {
        let symbol = format!("encode.int8.groups{groups}.offset{offset}{}", if paired { ".paired" } else { "" });
        Self { kind: "int8", symbol, granule_bytes: planes * LINE_BYTES, planes, groups, offset, paired }
    }

    pub fn f32() -> Self {
        Self::float("f32", 4)
    }

    pub fn bf16() -> Self {
        Self::float("bf16", 2)
    }

    fn float(kind: &'static str, bytes: usize) -> Self {
        let symbol = format!("encode.{kind}");
        Self { kind, symbol, granule_bytes: bytes * GRANULE, planes: 1, groups: 1, offset: 0, paired: false }
    }
}
