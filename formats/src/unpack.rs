//! From a record back to plain f32 matrices, rounded exactly as the formats' owners round them.

use crate::fields::flag_bit;
use crate::pack::{HEADER_WORDS, is_permutation};
use crate::{
    BLOCK, BlockLayout, Codes, Factor, Fields, Flags, Format, GRANULE, LINE_BYTES, MatrixLayout, Projection,
    RecordLayout, Role, TILE_ROWS,
};

/// A projection in the checkpoint's own row and column order.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    pub columns: usize,
    /// Row-major, with the factor applied.
    pub weights: Vec<f32>,
    /// One per row; zeros where the matrix has none.
    pub bias: Vec<f32>,
}

impl Matrix {
    /// `weights * x + bias` in f64.
    pub fn apply(&self, x: &[f64]) -> Vec<f64> {
        let dot = |row: &[f32]| row.iter().zip(x).map(|(&weight, x)| f64::from(weight) * x).sum::<f64>();
        self.weights.chunks(self.columns).zip(&self.bias).map(|(row, &bias)| dot(row) + f64::from(bias)).collect()
    }
}

impl RecordLayout {
    /// `None` for the gate of an ungated layer.
    pub fn unpack(&self, record: &[u8], projection: Projection) -> Option<Matrix> {
        let layout = self.matrix(projection)?;
        let row_order = self.down.column_order(record).filter(|_| !self.keeps_row_order(projection));
        let column_order = layout.column_order(record);
        let source = |order: &Option<Vec<u16>>, index: usize| order.as_ref().map_or(index, |order| order[index].into());

        let columns = layout.columns;
        let mut matrix = Matrix { columns, weights: vec![0.0; layout.rows * columns], bias: vec![0.0; layout.rows] };
        let mut stored = vec![0.0; columns];
        for row in 0..layout.rows {
            layout.unpack_row(record, row, &mut stored);
            let target = source(&row_order, row);
            for (column, &weight) in stored.iter().enumerate() {
                matrix.weights[target * columns + source(&column_order, column)] = weight;
            }
            matrix.bias[target] = layout.bias_offset.map_or(0.0, |offset| float_at(record, offset + 4 * row));
        }
        Some(matrix)
    }

    /// Whether the record's column orders are permutations. Kernels index with them, so check records from a file.
    pub fn has_valid_orders(&self, record: &[u8]) -> bool {
        let valid = |matrix: &MatrixLayout| {
            matrix.column_order(record).is_none_or(|order| is_permutation(&order, matrix.columns))
        };
        self.matrices().all(|(_, matrix)| valid(matrix))
    }
}

impl MatrixLayout {
    pub(crate) fn column_order(&self, record: &[u8]) -> Option<Vec<u16>> {
        let (pairs, _) = record[self.order_offset?..][..2 * self.columns].as_chunks();
        Some(pairs.iter().map(|&pair| u16::from_le_bytes(pair)).collect())
    }

    fn unpack_row(&self, record: &[u8], row: usize, weights: &mut [f32]) {
        let factor = |index: usize| self.factor_offset.map_or(1.0, |offset| float_at(record, offset + 4 * index));
        let apply_factor = |scale: f32| match self.spec.factor {
            Factor::Divisor => scale / factor(1),
            Factor::PerRow => scale * factor(row),
            _ => scale * factor(0),
        };
        let mut fields = Fields::default();
        for (block, weights) in weights.chunks_mut(BLOCK).enumerate() {
            let bytes = &record[self.block_offset(row / TILE_ROWS, block)..];
            self.block.read(bytes, row % TILE_ROWS, self.granules_in(block), &mut fields);
            self.spec.format.decode(&fields, apply_factor, weights);
        }
    }
}

impl BlockLayout {
    pub(crate) fn read(&self, block: &[u8], lane: usize, granules: usize, fields: &mut Fields) {
        let mut string = [0u32; HEADER_WORDS];
        for (line, word) in self.header_lines.iter().zip(&mut string) {
            *word = little_endian(&block[line.offset + lane * line.bytes..][..line.bytes]);
        }
        for header in &self.headers {
            let (field, bits) = (header.field, header.field.encoding.bits());
            for (index, value) in fields[field.role][..field.count()].iter_mut().enumerate() {
                let bit = header.first_bit + index * bits;
                *value = if field.shared {
                    little_endian(&block[bit / 8..][..4])
                } else {
                    let pair = u64::from(string[bit / 32]) | u64::from(string[bit / 32 + 1]) << 32;
                    (pair >> (bit % 32)) as u32 & u32::MAX >> (32 - bits)
                };
            }
        }

        let words = self.granule_bytes / LINE_BYTES;
        let word = |index: usize| little_endian(&block[self.codes_offset + index * LINE_BYTES + 4 * lane..][..4]);
        let (codes, _) = fields.codes.as_chunks_mut();
        if self.quads.is_empty() {
            (0..granules * words).for_each(|index| codes[index] = word(index).to_le_bytes());
            return;
        }
        for (granule, quads) in codes.chunks_mut(GRANULE / 4).take(granules).enumerate() {
            for (pieces, quad) in self.quads.iter().zip(quads) {
                let join = |high: u32, piece: &crate::Piece| {
                    high << piece.bits | word(granule * words + piece.word) >> piece.shift & piece.mask()
                };
                *quad = pieces.iter().rev().fold(0, join).to_le_bytes();
            }
        }
    }
}

impl Format {
    pub(crate) fn decode(&self, fields: &Fields, apply_factor: impl Fn(f32) -> f32, weights: &mut [f32]) {
        const FINEST_PERIOD: usize = 16;
        for (run, weights) in weights.chunks_mut(FINEST_PERIOD).enumerate() {
            let first = run * FINEST_PERIOD;
            let field =
                |role: Role| self.field(role).map(|field| field.encoding.value(fields[role][first / field.period]));
            let scale = field(Role::BlockScale).unwrap_or(1.0) * field(Role::Scale).unwrap_or(1.0);
            let scale = apply_factor(scale * (self.unit_log2 as f32).exp2());
            let min = field(Role::Min).map(|min| apply_factor(field(Role::BlockMin).unwrap_or(1.0) * min));
            let zero = field(Role::Zero).unwrap_or(0.0);
            for (column, weight) in (first..).zip(weights) {
                *weight = scale * (self.value(fields, column) - zero) - min.unwrap_or(0.0);
            }
        }
    }

    fn value(&self, fields: &Fields, column: usize) -> f32 {
        match self.codes {
            Codes::Integer(integer) => integer.value(u32::from(fields.codes[column]) & integer.mask()) as f32,
            Codes::Table(table) => table[usize::from(fields.codes[column] % 16)].into(),
            Codes::Float(float) => {
                let bytes = float.bits() / 8;
                float.value(little_endian(&fields.codes[column * bytes..][..bytes]))
            }
            Codes::Codebook(grid) => {
                let (run, place) = (column / grid.width(), column % grid.width());
                let index = usize::from(fields.codes[run]) | (fields[Role::IndexHigh][run] as usize) << 8;
                let magnitude = grid.entry(index % (1 << grid.index_bits())) >> (place % 4 * 8 + place / 4 * 4) & 7;
                let (flags, bit) = (fields[Role::Flags][column / GRANULE], flag_bit(column % GRANULE));
                let flag = match grid.flags() {
                    Flags::EvenParity if bit >= 28 => (flags & 0x0111_1111 << (bit % 4)).count_ones(),
                    Flags::PerWeight | Flags::EvenParity => flags >> bit,
                    Flags::PerOctet => flags >> (bit % 4),
                    Flags::PerGranule => flags,
                };
                grid.table()[(magnitude | (flag & 1) << 3) as usize].into()
            }
        }
    }
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte))
}

fn float_at(record: &[u8], offset: usize) -> f32 {
    f32::from_bits(little_endian(&record[offset..offset + 4]))
}
