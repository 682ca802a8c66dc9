//! An update of low rank, as a LoRA adapter has, merged into a matrix of floats while it is packed.

use half::{bf16, f16};

use crate::{BLOCK, Codes, Fields, Float, Format, Source};

/// `left * right` is added to the matrix.
pub struct LowRank {
    pub rank: usize,
    /// `[rows, rank]`
    pub left: Vec<f32>,
    /// `[rank, columns]`
    pub right: Vec<f32>,
}

impl LowRank {
    /// Whether the format holds a sum as closely as it held the weight.
    pub fn merges_into(format: &Format) -> bool {
        matches!(format.codes, Codes::Float(Float::F32 | Float::F16 | Float::Bf16))
    }

    pub fn merged<'a>(&'a self, base: &'a dyn Source, format: &Format) -> impl Source + use<'a> {
        let Codes::Float(float) = format.codes else { panic!("only floats are merged into") };
        Merged { base, update: self, float }
    }
}

struct Merged<'a> {
    base: &'a dyn Source,
    update: &'a LowRank,
    float: Float,
}

impl Source for Merged<'_> {
    fn read(&self, row: usize, block: usize, fields: &mut Fields) {
        let LowRank { rank, left, right } = self.update;
        let mut changes = [0.0; BLOCK];
        for (factor, line) in left[row * rank..][..*rank].iter().zip(right.chunks_exact(right.len() / rank)) {
            changes.iter_mut().zip(&line[block * BLOCK..]).for_each(|(change, value)| *change += factor * value);
        }
        self.base.read(row, block, fields);
        for (code, change) in fields.codes.chunks_exact_mut(self.float.bits() / 8).zip(changes) {
            let sum = self.float.value(code.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte))) + change;
            match self.float {
                Float::F16 => code.copy_from_slice(&f16::from_f32(sum).to_le_bytes()),
                Float::Bf16 => code.copy_from_slice(&bf16::from_f32(sum).to_le_bytes()),
                _ => code.copy_from_slice(&sum.to_le_bytes()),
            }
        }
    }

    fn bias(&self, row: usize) -> f32 {
        self.base.bias(row)
    }
}
