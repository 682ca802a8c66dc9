//! Finding a matrix's tensors, checking their shapes, and cutting out one expert's share.

use ftgen_formats::{Arrangement, ArrayLayout, Float};

use super::{Container, Grid, Matrix, Part, refuse, refuse_kind};
use crate::error::{error, require};
use crate::tensor::{Kind, Tensor};
use crate::{CheckpointError, Result};

impl<'a> Container<'a> {
    /// An array with a number for each of the matrix's scales.
    pub(super) fn like_scales(&self, tensor: &'a Tensor, matrix: &Matrix<'a>, bits: usize) -> Result<Part<'a>> {
        let scales = matrix.parts.scales.or(matrix.parts.factor).expect("scales come first");
        require!(
            tensor.shape == scales.tensor.shape,
            Malformed,
            "{}",
            refuse(tensor, "differs in shape from its scales")
        );
        let narrow = |bytes: usize| bytes * bits / scales.layout.bits;
        let arrangement = match scales.layout.arrangement {
            Arrangement::RowWords(_) => Arrangement::RowWords(bits / 8),
            rows => rows,
        };
        let layout = ArrayLayout { bits, float: None, arrangement, ..scales.layout };
        Ok(Part { tensor, offset: narrow(scales.offset), bytes: narrow(scales.bytes), layout, word_addend: 0 })
    }

    pub(super) fn find(&self, suffixes: &[&str]) -> Option<(&'a str, &'a Tensor)> {
        let found = self.tensors.iter().find(|(suffix, _)| suffixes.contains(&suffix.as_str()));
        found.map(|(suffix, tensor)| (suffix.as_str(), tensor))
    }

    pub(super) fn require(&self, suffixes: &[&str]) -> Result<(&'a str, &'a Tensor)> {
        let (known, wanted) = (&self.tensors[0].1.name, suffixes.join(" or "));
        self.find(suffixes).ok_or_else(|| error!(NotFound, "a tensor is missing: {known:?} has no {wanted} beside it"))
    }

    /// The shape of this expert's share.
    pub(super) fn shape(&self, tensor: &'a Tensor) -> Result<&'a [usize]> {
        match (self.stack, &tensor.shape[..]) {
            (None, shape) => Ok(shape),
            (Some((_, experts)), [count, shape @ ..]) if *count == experts => Ok(shape),
            (Some((_, experts)), shape) => {
                Err(error!(Malformed, "the tensor {:?} has the shape {shape:?}, not {experts} experts", tensor.name))
            }
        }
    }

    pub(super) fn wrong_shape(&self, tensor: &Tensor, share: &[usize]) -> CheckpointError {
        let expected: Vec<_> = self.stack.map(|(_, experts)| experts).iter().chain(share).copied().collect();
        error!(
            Malformed,
            "the tensor {:?} has the shape {:?}, but the model needs {expected:?}", tensor.name, tensor.shape
        )
    }

    pub(super) fn expect(&self, tensor: &'a Tensor, share: &[usize]) -> Result<()> {
        if self.shape(tensor).is_ok_and(|shape| shape == share) { Ok(()) } else { Err(self.wrong_shape(tensor, share)) }
    }

    fn orient(&self, [rows, columns]: Grid) -> Grid {
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(super) fn has_shape(&self, tensor: &'a Tensor, grid: Grid) -> bool {
        self.expect(tensor, &self.orient(grid)).is_ok()
    }

    /// Where this matrix's value lies in a tensor of one value for all, for each expert, or for each half of each.
    pub(super) fn scalar_index(&self, tensor: &'a Tensor) -> Option<usize> {
        let expert = self.stack.map_or(0, |(expert, _)| expert);
        if tensor.shape.iter().all(|&size| size == 1) {
            return Some(0);
        }
        match self.shape(tensor).ok()? {
            [2] => Some(2 * expert + self.half?),
            share => share.iter().all(|&size| size == 1).then_some(expert),
        }
    }

    pub(super) fn part(&self, tensor: &'a Tensor, bits: usize, arrangement: Arrangement) -> Part<'a> {
        let (expert, experts) = self.stack.unwrap_or((0, 1));
        let lines = tensor.shape.get(usize::from(self.stack.is_some())).copied().unwrap_or(1);
        let (layout, bytes) =
            (ArrayLayout { lines, bits, float: scale_float(tensor), arrangement }, tensor.bytes / experts);
        Part { tensor, offset: expert * bytes, bytes, layout, word_addend: 0 }
    }

    /// A tensor of this many rows and elements in each, stored either way round.
    pub(super) fn oriented(&self, tensor: &'a Tensor, grid: Grid, bits: usize) -> Result<Part<'a>> {
        self.expect(tensor, &self.orient(grid))?;
        Ok(self.part(
            tensor,
            bits,
            if self.transposed { Arrangement::RowWords(bits.div_ceil(8)) } else { Arrangement::Rows },
        ))
    }

    /// A float for each row.
    pub(super) fn column(&self, tensor: &'a Tensor) -> Result<Part<'a>> {
        let float = scale_float(tensor).ok_or_else(|| refuse_kind(tensor, "floats"))?;
        let mut part = self.part(tensor, float.bits(), Arrangement::Rows);
        part.layout.lines = self.rows;
        Ok(part)
    }
}

/// Scales in plain bytes are powers of two.
pub(super) fn scale_float(tensor: &Tensor) -> Option<Float> {
    match tensor.kind {
        Kind::Float(float) => Some(float),
        Kind::U8 => Some(Float::E8m0),
        _ => None,
    }
}
