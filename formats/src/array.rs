//! Two-dimensional arrays of narrow numbers, in the arrangements that checkpoints use, brought to row order.

use std::borrow::Cow;

use crate::Float;

/// How the stored lines of a tensor relate to the array's rows. A *string* is a little-endian run of numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrangement {
    /// Each line is a row's string.
    Rows,
    /// Each line holds one word, of this many bytes, from every row's string.
    RowWords(usize),
    /// Each line is a column's string.
    Columns,
    /// Each line holds one 32-bit word from every column's string.
    ColumnWords,
    /// Like `Columns`, but each word holds its four even rows and then its four odd ones.
    AwqColumns,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArrayLayout {
    /// The tensor's outer dimension.
    pub lines: usize,
    pub bits: usize,
    /// What the numbers are, unless they are integers.
    pub float: Option<Float>,
    pub arrangement: Arrangement,
}

/// An array whose rows are strings.
pub struct Array<'a> {
    bytes: Cow<'a, [u8]>,
    row_bytes: usize,
    /// The rows before it are not held.
    first_row: usize,
    pub(crate) bits: usize,
    pub(crate) float: Option<Float>,
}

impl<'a> Array<'a> {
    /// The bytes must be whole lines of whole words.
    pub fn new(bytes: Cow<'a, [u8]>, layout: ArrayLayout) -> Self {
        let ArrayLayout { lines, bits, float, arrangement } = layout;
        let stored = Self { row_bytes: bytes.len() / lines, first_row: 0, bytes, bits, float };
        match arrangement {
            Arrangement::Rows => stored,
            Arrangement::RowWords(bytes) => stored.transposed(bytes),
            Arrangement::Columns => stored.expanded().transposed(1),
            Arrangement::ColumnWords => stored.transposed(4).expanded().transposed(1),
            Arrangement::AwqColumns => stored.awq_rows(),
        }
    }

    /// As a band of a larger array.
    pub fn starting_at(self, first_row: usize) -> Self {
        Self { first_row, ..self }
    }

    fn rows(&self) -> std::slice::ChunksExact<'_, u8> {
        self.bytes.chunks_exact(self.row_bytes)
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[u8] {
        &self.bytes[(row - self.first_row) * self.row_bytes..][..self.row_bytes]
    }

    /// The numbers, of 8, 16 or 32 bits, at some columns of a row.
    #[inline]
    pub(crate) fn gather(&self, row: usize, columns: &[usize], numbers: &mut [u32]) {
        let (bytes, pairs) = (self.row(row), numbers.iter_mut().zip(columns));
        match self.bits {
            8 => pairs.for_each(|(number, &at)| *number = bytes[at].into()),
            16 => pairs.for_each(|(number, &at)| *number = u16::from_le_bytes(bytes.as_chunks().0[at]).into()),
            _ => pairs.for_each(|(number, &at)| *number = u32::from_le_bytes(bytes.as_chunks().0[at])),
        }
    }

    pub(crate) fn get(&self, row: usize, column: usize) -> u32 {
        let mut number = [0];
        self.gather(row, &[column], &mut number);
        number[0]
    }

    /// What a float means; NaN if it is not finite.
    pub(crate) fn value(&self, row: usize, column: usize) -> f32 {
        let (float, stored) = (self.float.unwrap_or(Float::F32), self.get(row, column));
        if !stored & float.non_finite_bits() == 0 { f32::NAN } else { float.value(stored) }
    }

    pub(crate) fn raw_value(&self, row: usize, column: usize) -> f32 {
        self.float.unwrap_or(Float::F32).value(self.get(row, column))
    }

    /// Every number of an array of 8, 16 or 32 bits.
    pub(crate) fn numbers(&self) -> impl Iterator<Item = u32> {
        let columns = 8 * self.row_bytes / self.bits;
        (0..self.rows().len()).flat_map(move |row| (0..columns).map(move |column| self.get(row, column)))
    }

    fn with(&self, bytes: Vec<u8>, row_bytes: usize, bits: usize) -> Array<'static> {
        Array { bytes: bytes.into(), row_bytes, first_row: 0, bits, float: self.float }
    }

    /// With a byte for each number.
    fn expanded(&self) -> Array<'static> {
        let columns = 8 * self.row_bytes / self.bits;
        let mut bytes = vec![0; self.rows().len() * columns];
        self.rows().zip(bytes.chunks_exact_mut(columns)).for_each(|(row, numbers)| expand(row, self.bits, numbers));
        self.with(bytes, columns, 8)
    }

    /// With a byte for each number, and the columns in this order.
    pub(crate) fn reordered(&self, order: &[u16]) -> Array<'static> {
        let mut bytes = Vec::with_capacity(self.rows().len() * order.len());
        let mut numbers = vec![0; order.len()];
        for row in self.rows() {
            expand(row, self.bits, &mut numbers);
            bytes.extend(order.iter().map(|&column| numbers[usize::from(column)]));
        }
        self.with(bytes, order.len(), 8)
    }

    fn transposed(&self, word_bytes: usize) -> Array<'static> {
        let lines = self.rows().len();
        let bytes = match word_bytes {
            1 => transpose::<1>(&self.bytes, lines),
            2 => transpose::<2>(&self.bytes, lines),
            _ => transpose::<4>(&self.bytes, lines),
        };
        self.with(bytes, lines * word_bytes, self.bits)
    }

    /// Moves whole words first, which is an eighth of the scattered accesses that moving nibbles would be.
    fn awq_rows(&self) -> Array<'static> {
        let (columns, octets) = (self.rows().len(), self.transposed(4));
        let mut bytes = Vec::with_capacity(2 * self.bytes.len());
        for words in octets.rows() {
            for shift in [0, 16, 4, 20, 8, 24, 12, 28] {
                bytes.extend(words.as_chunks().0.iter().map(|&word| (u32::from_le_bytes(word) >> shift) as u8 & 15));
            }
        }
        self.with(bytes, columns, 8)
    }
}

fn transpose<const WORD: usize>(bytes: &[u8], lines: usize) -> Vec<u8> {
    /// Lines taken together: few enough that their cache lines survive a power-of-two stride.
    const BAND: usize = 8;
    let words = bytes.as_chunks::<WORD>().0;
    let width = words.len() / lines;
    let mut transposed = vec![[0; WORD]; words.len()];
    let strip_width = 64 / WORD;
    // A strip is a cache line wide, so each source line is used whole while the strip's outputs stay cached.
    for (strip, outputs) in transposed.chunks_mut(strip_width * lines).enumerate() {
        for (band, inputs) in words.chunks(BAND * width).enumerate() {
            for (column, output) in (strip * strip_width..).zip(outputs.chunks_exact_mut(lines)) {
                let output = &mut output[band * BAND..];
                if inputs.len() == BAND * width {
                    let gathered: [_; BAND] = std::array::from_fn(|line| inputs[line * width + column]);
                    output[..BAND].copy_from_slice(&gathered);
                } else {
                    output.iter_mut().enumerate().for_each(|(line, word)| *word = inputs[line * width + column]);
                }
            }
        }
    }
    transposed.into_flattened()
}

/// Gives each number of a string, of up to 8 bits, a byte of its own. Stops at the end of either.
#[inline]
pub(crate) fn expand(string: &[u8], bits: usize, numbers: &mut [u8]) {
    match bits {
        4 => {
            for (pair, &byte) in numbers.as_chunks_mut().0.iter_mut().zip(string) {
                *pair = ((u16::from(byte) << 4 | u16::from(byte)) & 0x0f0f).to_le_bytes();
            }
        }
        1 => expand_octets::<1>(string, numbers),
        2 => expand_octets::<2>(string, numbers),
        3 => expand_octets::<3>(string, numbers),
        5 => expand_octets::<5>(string, numbers),
        6 => expand_octets::<6>(string, numbers),
        7 => expand_octets::<7>(string, numbers),
        _ => numbers.iter_mut().zip(string).for_each(|(number, &byte)| *number = byte),
    }
}

/// Eight numbers fill `BITS` bytes. Three steps spread them: to 32-bit lanes, to 16-bit lanes, to bytes.
#[inline]
fn expand_octets<const BITS: usize>(string: &[u8], numbers: &mut [u8]) {
    for (octet, bytes) in numbers.as_chunks_mut().0.iter_mut().zip(string.as_chunks::<BITS>().0) {
        let mut lanes = bytes.iter().rev().fold(0, |lanes, &byte| lanes << 8 | u64::from(byte));
        for (count, ones) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
            let low: u64 = ones * ((1 << (count * BITS)) - 1);
            lanes = lanes & low | (lanes >> (count * BITS) & low) << (8 * count);
        }
        *octet = lanes.to_le_bytes();
    }
}
