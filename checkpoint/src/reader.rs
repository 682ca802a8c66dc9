//! Reads an expert's matrices into its record, holding as little of them as it can.

use ftgen_formats::{Arrangement, Array, ArrayLayout, LowRank, Projection, RecordLayout, StoredMatrix, TILE_ROWS};

use crate::Result;
use crate::container::{Matrix, Part};
use crate::tensor::Tensor;

/// Codes are read in bands of about this size, which are still in the cache when they are packed.
const BAND_BYTES: usize = 256 << 10;

pub(crate) struct Reader<'a> {
    layout: &'a RecordLayout,
    record: &'a mut [u8],
    /// The codes that were last read whole. Where gate and up are merged, the second finds them here.
    whole: Option<(&'a Tensor, Array<'a>)>,
}

fn read(part: Part<'_>) -> Result<Array<'_>> {
    part.tensor.file.download(&|_| {})?;
    let mut bytes = part.tensor.file.read(part.tensor.offset + part.offset as u64, part.bytes)?;
    if part.word_addend != 0 {
        let add = |word: &mut [u8; 4]| *word = u32::from_le_bytes(*word).wrapping_add(part.word_addend).to_le_bytes();
        bytes.to_mut().as_chunks_mut().0.iter_mut().for_each(add);
    }
    Ok(Array::new(bytes, part.layout))
}

impl<'a> Reader<'a> {
    pub fn new(layout: &'a RecordLayout, record: &'a mut [u8]) -> Self {
        Self { layout, record, whole: None }
    }

    pub fn pack(&mut self, projection: Projection, stored: &Matrix<'a>, update: Option<&LowRank>) -> Result<()> {
        let Matrix { spec, storage, codes, parts } = stored;
        let matrix = self.layout.matrix(projection).expect("a matrix of this layer");
        let (codes, others) = (*codes, parts.try_map(|&part| read(part))?);
        let mut pack = |codes: &Array, tiles| -> Result<()> {
            let source = StoredMatrix::new(matrix, *storage, codes, &others)?;
            match update {
                None => Ok(self.layout.pack(projection, &source, tiles, self.record)?),
                Some(update) => {
                    Ok(self.layout.pack(projection, &update.merged(&source, &spec.format), tiles, self.record)?)
                }
            }
        };
        if codes.layout.arrangement != Arrangement::Rows || spec.permuted || !self.layout.keeps_row_order(projection) {
            let kept = self.whole.take().filter(|(tensor, _)| std::ptr::eq(*tensor, codes.tensor));
            let (_, whole) =
                self.whole.insert((codes.tensor, kept.map_or_else(|| read(codes), |(_, whole)| Ok(whole))?));
            return pack(whole, 0..matrix.tiles());
        }
        let row_bytes = codes.bytes / codes.layout.lines;
        let band = BAND_BYTES.div_ceil(TILE_ROWS * storage.rows.step * row_bytes);
        (0..matrix.tiles()).step_by(band).try_for_each(|first| {
            let tiles = first..(first + band).min(matrix.tiles());
            let [start, last] =
                [tiles.start * TILE_ROWS, tiles.end * TILE_ROWS - 1].map(|row| storage.rows.stored(row));
            let layout = ArrayLayout { lines: last + 1 - start, ..codes.layout };
            let part =
                Part { offset: codes.offset + start * row_bytes, bytes: layout.lines * row_bytes, layout, ..codes };
            pack(&read(part)?.starting_at(start), tiles)
        })
    }
}
