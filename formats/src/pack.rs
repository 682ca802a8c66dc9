//! From a checkpoint's matrices to an expert's record.

use std::ops::Range;

use crate::block::quad_pieces;
use crate::{
    BLOCK, BlockLayout, Codes, Encoding, Factor, Fields, Float, FormatError, GRANULE, LINE_BYTES, MatrixLayout,
    Projection, RecordLayout, Result, Role, Source, TILE_ROWS,
};

/// More than the widest header: 16 f32 scales, as many mins, and zero points.
pub(crate) const HEADER_WORDS: usize = 48;

impl RecordLayout {
    /// The matrices in the order in which they must be packed. Down is first, because its columns order the others' rows.
    pub fn packing_order(&self) -> impl Iterator<Item = (Projection, &MatrixLayout)> {
        [Projection::Down, Projection::Gate, Projection::Up]
            .into_iter()
            .filter_map(|own| Some((own, self.matrix(own)?)))
    }

    /// Whether a run of this matrix's tiles holds the same run of its source's rows.
    pub fn keeps_row_order(&self, projection: Projection) -> bool {
        projection == Projection::Down || !self.down.spec.permuted
    }

    /// Packs a run of a matrix's tiles; with tile 0 go its factors, biases and column order. Once every tile is packed,
    /// every byte of the record is written. Refuses scales and FP8 codes that are not finite, which kernels would turn
    /// into plausible numbers.
    pub fn pack(
        &self,
        projection: Projection,
        source: &dyn Source,
        tiles: Range<usize>,
        record: &mut [u8],
    ) -> Result<()> {
        assert_eq!(record.len(), self.bytes, "a record of another layout");
        let matrix = self.matrix(projection).expect("a matrix of this layer");
        let row_order = self.down.column_order(record).filter(|_| !self.keeps_row_order(projection));
        let source_row = |row: usize| row_order.as_ref().map_or(row, |order| order[row].into());
        if tiles.start == 0 {
            if projection == Projection::Down {
                record[matrix.block_offset(matrix.tiles(), 0)..].fill(0);
            }
            matrix.pack_order(source.column_order(), record)?;
            matrix.pack_row_values(source, source_row, record)?;
        }
        tiles.into_iter().try_for_each(|tile| matrix.pack_tile(source, source_row, tile, record))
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

    /// Block by block, so that the lines which 16 rows fill in turn stay in the first cache.
    fn pack_tile(
        &self,
        source: &dyn Source,
        source_row: impl Fn(usize) -> usize,
        tile: usize,
        record: &mut [u8],
    ) -> Result<()> {
        let mut fields = Fields::default();
        let mut rest = &mut record[self.block_offset(tile, 0)..][..self.tile_bytes];
        for block in 0..self.blocks() {
            let granules = self.granules_in(block);
            let bytes = rest.split_off_mut(..self.block.bytes(granules)).expect("a tile holds its blocks");
            bytes[..self.block.codes_offset].fill(0);
            for lane in 0..TILE_ROWS {
                let row = source_row(tile * TILE_ROWS + lane);
                source.read(row, block, &mut fields);
                if let Some(what) = self.find_non_finite(&fields, granules * GRANULE) {
                    return Err(not_finite(what, row));
                }
                self.block.write_header(&fields, lane, granules, bytes);
                self.block.write_codes(&fields, lane, &mut bytes[self.block.codes_offset..]);
            }
        }
        rest.fill(0);
        Ok(())
    }

    fn find_non_finite(&self, fields: &Fields, columns: usize) -> Option<&'static str> {
        if let Codes::Float(float @ (Float::E4m3 | Float::E5m2)) = self.spec.format.codes {
            let ones = float.non_finite_bits() as u8;
            if fields.codes[..columns].iter().fold(false, |found, code| found | (code & ones == ones)) {
                return Some("an FP8 weight");
            }
        }
        self.spec.format.fields.iter().find_map(|field| {
            let Encoding::Float(float) = field.encoding else { return None };
            let (ones, values) = (float.non_finite_bits(), &fields[field.role][..field.count_in(columns)]);
            let found = values.iter().fold(false, |found, value| found | (value & ones == ones));
            found.then_some(if matches!(field.role, Role::Min | Role::BlockMin) { "a min" } else { "a scale" })
        })
    }

    fn pack_row_values(
        &self,
        source: &dyn Source,
        source_row: impl Fn(usize) -> usize,
        record: &mut [u8],
    ) -> Result<()> {
        let mut put = |what, offset: usize, index: usize, row: usize, value: f32| {
            put_word(record, offset + 4 * index, value.to_bits());
            if value.is_finite() { Ok(()) } else { Err(not_finite(what, row)) }
        };
        let rows = || (0..self.rows).map(|index| (index, source_row(index)));
        if let Some(offset) = self.factor_offset {
            match self.spec.factor {
                Factor::PerRow => {
                    rows().try_for_each(|(index, row)| put("a scale", offset, index, row, source.factor(row)))?;
                }
                Factor::Divisor => {
                    put("the global scale's reciprocal", offset, 0, 0, source.factor(0).recip())?;
                    // That of a matrix of zeros is infinite. The largest float divides its zeros as well.
                    put("the global scale", offset, 1, 0, source.factor(0).min(f32::MAX))?;
                }
                _ => put("the global scale", offset, 0, 0, source.factor(0))?,
            }
        }
        let Some(offset) = self.bias_offset else { return Ok(()) };
        rows().try_for_each(|(index, row)| put("the bias", offset, index, row, source.bias(row)))
    }
}

fn not_finite(what: &str, row: usize) -> FormatError {
    FormatError::BadWeights(format!("{what} is NaN or infinite in row {row}"))
}

impl BlockLayout {
    fn write_header(&self, fields: &Fields, lane: usize, granules: usize, block: &mut [u8]) {
        let mut string = [0u32; HEADER_WORDS];
        for header in &self.headers {
            let (field, bits) = (header.field, header.field.encoding.bits());
            let values = &fields[field.role][..field.count_in(granules * GRANULE)];
            if field.shared {
                values.iter().zip(header.first_bit / 32..).for_each(|(&value, word)| put_word(block, 4 * word, value));
                continue;
            }
            match bits {
                1 => append::<32>(values, 1, header.first_bit, &mut string),
                2 => append::<16>(values, 2, header.first_bit, &mut string),
                4 => append::<8>(values, 4, header.first_bit, &mut string),
                6 => append::<4>(values, 6, header.first_bit, &mut string),
                8 => append::<4>(values, 8, header.first_bit, &mut string),
                16 => append::<2>(values, 16, header.first_bit, &mut string),
                _ => append::<1>(values, bits, header.first_bit, &mut string),
            }
        }
        for (line, &word) in self.header_lines.iter().zip(&string) {
            let at = line.offset + lane * line.bytes;
            match line.bytes {
                1 => block[at] = word as u8,
                2 => block[at..at + 2].copy_from_slice(&(word as u16).to_le_bytes()),
                _ => put_word(block, at, word),
            }
        }
    }

    fn write_codes(&self, fields: &Fields, lane: usize, bytes: &mut [u8]) {
        let lines = bytes.as_chunks_mut::<4>().0.as_chunks_mut().0;
        let (lane, codes) = (lane % TILE_ROWS, fields.codes.as_chunks().0);
        match if self.quads.is_empty() { 8 } else { self.granule_bytes / LINE_BYTES } {
            1 => write_quads::<1>(codes, lane, lines),
            2 => write_quads::<2>(codes, lane, lines),
            3 => write_quads::<3>(codes, lane, lines),
            4 => write_quads::<4>(codes, lane, lines),
            5 => write_quads::<5>(codes, lane, lines),
            6 => write_quads::<6>(codes, lane, lines),
            7 => write_quads::<7>(codes, lane, lines),
            _ => lines.iter_mut().zip(codes).for_each(|(line, &word)| line[lane] = word),
        }
    }
}

/// Puts numbers in a bit string, `RUN` at a time: a run fits a word, and its shifts are constants once inlined.
#[inline(always)]
fn append<const RUN: usize>(numbers: &[u32], bits: usize, mut at: usize, string: &mut [u32; HEADER_WORDS]) {
    let mut put = |run: &[u32]| {
        let joined =
            run.iter().rev().fold(0, |joined, number| joined << bits | u64::from(number & u32::MAX >> (32 - bits)));
        string[at / 32] |= (joined << (at % 32)) as u32;
        string[at / 32 + 1] |= (joined << (at % 32) >> 32) as u32;
        at += RUN * bits;
    };
    let (runs, rest) = numbers.as_chunks::<RUN>();
    runs.iter().for_each(|run| put(run));
    put(rest);
}

/// With the width a constant, the pieces unroll into a few shifts and masks.
fn write_quads<const BITS: usize>(codes: &[[u8; 4]], lane: usize, lines: &mut [[[u8; 4]; TILE_ROWS]]) {
    let granules = codes[..BLOCK / 4].as_chunks::<{ GRANULE / 4 }>().0;
    for (quads, lines) in granules.iter().zip(lines.as_chunks_mut::<BITS>().0) {
        let (rests, mut words) = (&mut quads.map(u32::from_le_bytes), [0; BITS]);
        // The compiler would leave a loop over the pieces rolled, at a third of the speed.
        macro_rules! place {
            ($($index:literal)+) => {$(
                if let Some((quad, piece)) = const { quad_pieces(BITS)[$index] } {
                    words[piece.word] |= (rests[quad] & piece.mask()) << piece.shift;
                    rests[quad] >>= piece.bits;
                }
            )+};
        }
        place!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
        lines.iter_mut().zip(words).for_each(|(line, word)| line[lane] = word.to_le_bytes());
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
