//! Where an expert's matrices lie in its record:
//!
//! ```text
//! | gate tile 0 | up tile 0 | gate tile 1 | up tile 1 | ... | down tiles | factors, biases, column orders | padding |
//! ```
//!
//! A tile is the blocks of 16 rows, in column order. Gate and up alternate, so one stream yields whole activations.

use crate::block::SECTOR_BYTES;
use crate::{BLOCK, BlockLayout, Factor, GRANULE, LINE_BYTES, LayerSpec, MatrixSpec, Projection, TILE_ROWS};

const PAGE_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct RecordLayout {
    pub gate: Option<MatrixLayout>,
    pub up: MatrixLayout,
    pub down: MatrixLayout,
    /// A multiple of the page size: records lie this far apart, in host memory and in GPU slots.
    pub bytes: usize,
}

/// Offsets are in bytes from the record's start.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixLayout {
    pub spec: MatrixSpec,
    pub block: BlockLayout,
    pub rows: usize,
    pub columns: usize,
    pub first_tile: usize,
    pub tile_bytes: usize,
    pub tile_stride: usize,
    /// One f32, or one per row; see [`Factor`].
    pub factor_offset: Option<usize>,
    /// An f32 per row.
    pub bias_offset: Option<usize>,
    /// A u16 per stored column: the input that it multiplies. Kernels ignore the down matrix's, because packing puts
    /// the rows of gate and up in that order.
    pub order_offset: Option<usize>,
}

impl RecordLayout {
    pub fn new(layer: &LayerSpec) -> Self {
        let lay_out = |projection, spec| MatrixLayout::new(spec, layer.shape(projection));
        let mut gate = layer.gate.as_ref().map(|spec| lay_out(Projection::Gate, spec));
        let (mut up, mut down) = (lay_out(Projection::Up, &layer.up), lay_out(Projection::Down, &layer.down));
        if let Some(gate) = &mut gate {
            up.first_tile = gate.tile_bytes;
            up.tile_stride += gate.tile_bytes;
            gate.tile_stride = up.tile_stride;
        }
        down.first_tile = up.tiles() * up.tile_stride;

        let mut end = down.first_tile + down.tiles() * down.tile_stride;
        let mut reserve = |bytes: usize| {
            let start = end.next_multiple_of(LINE_BYTES);
            end = start + bytes;
            start
        };
        for matrix in gate.iter_mut().chain([&mut up, &mut down]) {
            matrix.factor_offset = match matrix.spec.factor {
                Factor::None => None,
                Factor::PerMatrix | Factor::Divisor => Some(reserve(8)),
                Factor::PerRow => Some(reserve(4 * matrix.rows)),
            };
            matrix.bias_offset = matrix.spec.bias.then(|| reserve(4 * matrix.rows));
            matrix.order_offset = matrix.spec.permuted.then(|| reserve(2 * matrix.columns));
        }
        Self { gate, up, down, bytes: end.next_multiple_of(PAGE_BYTES) }
    }

    pub fn matrix(&self, projection: Projection) -> Option<&MatrixLayout> {
        [self.gate.as_ref(), Some(&self.up), Some(&self.down)][projection as usize]
    }

    pub fn matrices(&self) -> impl Iterator<Item = (Projection, &MatrixLayout)> {
        Projection::ALL.into_iter().filter_map(|projection| Some((projection, self.matrix(projection)?)))
    }
}

impl MatrixLayout {
    fn new(spec: &MatrixSpec, (rows, columns): (usize, usize)) -> Self {
        let block = BlockLayout::new(&spec.format);
        let bytes = columns.div_ceil(BLOCK) * block.codes_offset + columns / GRANULE * block.granule_bytes;
        let tile_bytes = bytes.next_multiple_of(SECTOR_BYTES);
        Self {
            spec: spec.clone(),
            block,
            rows,
            columns,
            first_tile: 0,
            tile_bytes,
            tile_stride: tile_bytes,
            factor_offset: None,
            bias_offset: None,
            order_offset: None,
        }
    }

    pub const fn tiles(&self) -> usize {
        self.rows / TILE_ROWS
    }

    /// Blocks in a tile, counting a short one.
    pub const fn blocks(&self) -> usize {
        self.columns.div_ceil(BLOCK)
    }

    /// Eight, or fewer in a short last block.
    pub fn granules_in(&self, block: usize) -> usize {
        (self.columns - block * BLOCK).min(BLOCK) / GRANULE
    }

    pub const fn block_offset(&self, tile: usize, block: usize) -> usize {
        self.first_tile + tile * self.tile_stride + block * self.block.stride()
    }
}
