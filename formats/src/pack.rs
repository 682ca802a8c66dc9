//! From a checkpoint's matrices to an expert's record.

use crate::{
    BlockLayout, Factor, Fields, FormatError, GRANULE, LINE_BYTES, MatrixLayout, Projection, RecordLayout, Result,
    Source, TILE_ROWS,
};

/// More than the widest header: 16 f32 scales, as many mins, and zero points.
pub(crate) const HEADER_WORDS: usize = 48;

impl RecordLayout {
    /// Writes every byte of `record`. `sources` holds gate, up and down; an ungated layer has no gate.
    pub fn pack(&self, sources: [Option<&dyn Source>; 3], record: &mut [u8]) -> Result<()> {
        assert_eq!(record.len(), self.bytes, "a record of another layout");
        record.fill(0);
        let source_of = |projection: Projection| {
            let missing = || FormatError::BadWeights(format!("the {} matrix is missing", projection.name()));
            sources[projection as usize].ok_or_else(missing)
        };
        for (projection, matrix) in self.matrices() {
            matrix.pack_order(source_of(projection)?.column_order(), record)?;
        }
        let channel_order = self.down.spec.permuted.then_some(source_of(Projection::Down)?.column_order());
        for (projection, matrix) in self.matrices() {
            let row_order = channel_order.filter(|_| projection != Projection::Down);
            matrix.pack(source_of(projection)?, |row| row_order.map_or(row, |order| order[row].into()), record)?;
        }
        Ok(())
    }
}

impl MatrixLayout {
    fn pack_order(&self, order: &[u16], record: &mut [u8]) -> Result<()> {
        let Some(offset) = self.order_offset else { return Ok(()) };
        if !is_permutation(order, self.columns) {
            return Err(FormatError::BadWeights("an act-order matrix does not use each column once".into()));
        }
        for (bytes, column) in record[offset..].as_chunks_mut().0.iter_mut().zip(order) {
            *bytes = column.to_le_bytes();
        }
        Ok(())
    }

    fn pack(&self, source: &dyn Source, source_row: impl Fn(usize) -> usize, record: &mut [u8]) -> Result<()> {
        let mut fields = Fields::default();
        for row in 0..self.rows {
            for block in 0..self.blocks() {
                source.read(source_row(row), block, &mut fields)?;
                let bytes = &mut record[self.block_offset(row / TILE_ROWS, block)..];
                self.block.write(&fields, row % TILE_ROWS, self.granules_in(block), bytes);
            }
        }
        let mut put = |offset: usize, index: usize, value: f32| put_word(record, offset + 4 * index, value.to_bits());
        if let Some(offset) = self.factor_offset {
            match self.spec.factor {
                Factor::PerRow => (0..self.rows).for_each(|row| put(offset, row, source.factor(source_row(row)))),
                Factor::Divisor => {
                    put(offset, 0, source.factor(0).recip());
                    put(offset, 1, source.factor(0));
                }
                _ => put(offset, 0, source.factor(0)),
            }
        }
        if let Some(offset) = self.bias_offset {
            (0..self.rows).for_each(|row| put(offset, row, source.bias(source_row(row))));
        }
        Ok(())
    }
}

impl BlockLayout {
    fn write(&self, fields: &Fields, lane: usize, granules: usize, block: &mut [u8]) {
        let mut string = [0u32; HEADER_WORDS];
        for header in &self.headers {
            let (field, bits) = (header.field, header.field.encoding.bits());
            let present = (granules * GRANULE).div_ceil(field.period);
            for (index, &value) in fields[field.role][..present].iter().enumerate() {
                let bit = header.first_bit + index * bits;
                if field.shared {
                    put_word(block, bit / 8, value);
                } else {
                    let placed = u64::from(value & u32::MAX >> (32 - bits)) << (bit % 32);
                    string[bit / 32] |= placed as u32;
                    string[bit / 32 + 1] |= (placed >> 32) as u32;
                }
            }
        }
        for (line, word) in self.header_lines.iter().zip(string) {
            block[line.offset + lane * line.bytes..][..line.bytes].copy_from_slice(&word.to_le_bytes()[..line.bytes]);
        }

        let words = self.granule_bytes / LINE_BYTES;
        let (codes, _) = fields.codes.as_chunks();
        let mut put =
            |index: usize, word: u32| put_word(block, self.codes_offset + index * LINE_BYTES + 4 * lane, word);
        if self.quads.is_empty() || words == 8 {
            codes[..granules * words]
                .iter()
                .enumerate()
                .for_each(|(index, &word)| put(index, u32::from_le_bytes(word)));
            return;
        }
        for (granule, quads) in codes.chunks(GRANULE / 4).take(granules).enumerate() {
            let mut packed = [0; 8];
            for (pieces, &quad) in self.quads.iter().zip(quads) {
                let mut rest = u32::from_le_bytes(quad);
                for piece in pieces {
                    packed[piece.word] |= (rest & piece.mask()) << piece.shift;
                    rest >>= piece.bits;
                }
            }
            packed[..words].iter().enumerate().for_each(|(index, &word)| put(granule * words + index, word));
        }
    }
}

pub(crate) fn is_permutation(order: &[u16], columns: usize) -> bool {
    let mut unseen = vec![true; columns];
    order.len() == columns
        && order.iter().all(|&column| unseen.get_mut(usize::from(column)).is_some_and(std::mem::take))
}

fn put_word(bytes: &mut [u8], offset: usize, word: u32) {
    bytes[offset..offset + 4].copy_from_slice(&word.to_le_bytes());
}
