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
}

impl Input {
    /// Each plane of a granule is a `Quantized`, in a cache line of its own.
    pub fn int8(planes: usize, groups: usize, offset: i32) -> Self {
        let symbol = format!("encode.int8.groups{groups}.offset{offset}");
        Self { kind: "int8", symbol, granule_bytes: planes * LINE_BYTES, planes, groups, offset }
    }

    pub fn f32() -> Self {
        Self::float("f32", 4)
    }

    pub fn bf16() -> Self {
        Self::float("bf16", 2)
    }

    fn float(kind: &'static str, bytes: usize) -> Self {
        Self { kind, symbol: format!("encode.{kind}"), granule_bytes: bytes * GRANULE, planes: 1, groups: 1, offset: 0 }
    }
}
