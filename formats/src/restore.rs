//! From a record back to the rows that ggml stores, for an engine that has given its own copy up.
//!
//! A reader only moves and flips bits. So its inverse is learnt from it, by setting one stored bit at a time.

use crate::{BLOCK, Fields, Format, GgmlType, MatrixLayout, Role, TILE_ROWS};

/// A bit among a block's numbers.
#[derive(Clone, Copy)]
enum Bit {
    Code { byte: usize, bit: u32 },
    Field { role: Role, index: usize, bit: u32 },
}

impl Bit {
    fn of(self, fields: &Fields) -> u8 {
        match self {
            Self::Code { byte, bit } => fields.codes[byte] >> bit & 1,
            Self::Field { role, index, bit } => (fields[role][index] >> bit & 1) as u8,
        }
    }

    /// The first that differs, among those that a record keeps.
    fn difference(a: &Fields, b: &Fields, format: &Format) -> Option<Self> {
        if let Some(byte) = (0..BLOCK).find(|&byte| a.codes[byte] != b.codes[byte]) {
            return Some(Self::Code { byte, bit: (a.codes[byte] ^ b.codes[byte]).trailing_zeros() });
        }
        format.fields.iter().find_map(|field| {
            (0..field.count()).find_map(|index| {
                let (role, bit) = (field.role, (a[field.role][index] ^ b[field.role][index]).trailing_zeros());
                ((bit as usize) < field.encoding.bits()).then_some(Self::Field { role, index, bit })
            })
        })
    }
}

/// Writes a matrix's rows as ggml stores them.
pub struct Restorer<'a> {
    matrix: &'a MatrixLayout,
    /// The stored bytes of 256 columns.
    block_bytes: usize,
    /// For each stored bit: where it went, and whether it was flipped. The type ignores a bit that went nowhere.
    /// Floats are stored as they are, and have none.
    places: Vec<Option<(Bit, u8)>>,
}

impl<'a> Restorer<'a> {
    /// Whether a format's rows can be restored. TQ1_0 stores fractions, which its reader multiplies out.
    pub fn knows(format: &Format) -> bool {
        let name = format.name.as_str();
        ["f32", "f16", "bf16"].contains(&name)
            || (name != "tq1_0" && GgmlType::ALL.iter().any(|kind| kind.format == name))
    }

    /// For a matrix that was packed from ggml's rows, in a format that it knows.
    pub fn new(matrix: &'a MatrixLayout) -> Self {
        let format = &matrix.spec.format;
        let Some(kind) = GgmlType::ALL.iter().find(|kind| kind.format == format.name) else {
            return Self { matrix, block_bytes: BLOCK * format.bits_per_weight() as usize / 8, places: Vec::new() };
        };
        let block_bytes = BLOCK / kind.columns * kind.bytes;
        let read = |set: Option<usize>| {
            let (mut stored, mut fields) = (vec![0; block_bytes], Fields::default());
            if let Some(bit) = set {
                stored[bit / 8] = 1 << (bit % 8);
            }
            kind.read(&stored, &mut fields);
            fields
        };
        let zeros = read(None);
        let place = |bit| Bit::difference(&read(Some(bit)), &zeros, format).map(|place| (place, place.of(&zeros)));
        Self { matrix, block_bytes, places: (0..8 * block_bytes).map(place).collect() }
    }

    /// `stored` has room for all the rows.
    pub fn restore(&self, record: &[u8], stored: &mut [u8]) {
        let (matrix, mut fields) = (self.matrix, Fields::default());
        for (row, stored) in stored.chunks_mut(stored.len() / matrix.rows).enumerate() {
            for (block, stored) in stored.chunks_mut(self.block_bytes).enumerate() {
                let packed = &record[matrix.block_offset(row / TILE_ROWS, block)..];
                matrix.block.read(packed, row % TILE_ROWS, matrix.granules_in(block), &mut fields);
                if self.places.is_empty() {
                    stored.copy_from_slice(&fields.codes[..stored.len()]);
                }
                for (byte, places) in stored.iter_mut().zip(self.places.chunks(8)) {
                    let value = |place: &Option<(Bit, u8)>| place.map_or(0, |(bit, flipped)| bit.of(&fields) ^ flipped);
                    *byte = places.iter().rev().fold(0, |high, place| high << 1 | value(place));
                }
            }
        }
    }
}
