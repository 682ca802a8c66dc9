//! Codebooks through byte permutes. A gather fetches 16 entries, at the cost of about twenty other instructions; a
//! permute takes the 64 indices of a whole line, but searches only 64 entries and yields only a byte of each.

use ftgen_formats::{GRANULE, Grid, Role};
use serde::Serialize;

use crate::graph::{Decoder, Value};

/// The bits of an index that a permute reads.
const PERMUTE_BITS: usize = 6;

/// The context of `permute.ll.tera`.
#[derive(Serialize)]
pub struct Permutes {
    /// The entries as 16 bits of magnitudes: their low bytes, then their high ones, each in tables of 64.
    planes: Vec<Vec<Vec<i8>>>,
    /// Index words in a granule; each has four indices.
    words: usize,
    high_bits: usize,
    magnitude_bits: usize,
    quads: Vec<Quad>,
}

#[derive(Serialize)]
struct Quad {
    /// The vector that holds its magnitudes, and their first bit in each lane.
    source: usize,
    first_bit: usize,
    /// Moves its flags left, to just above the magnitudes; negative for right.
    flag_shift: i32,
    /// Ignores the other flags that come along.
    table: Vec<i8>,
}

impl Permutes {
    /// `table` is the grid's, in the bytes that the dot product takes.
    pub fn new(grid: Grid, table: [i8; 16]) -> Self {
        let (width, magnitude_bits) = (grid.width(), if grid.width() == 8 { 2 } else { 3 });
        let narrow = |index: usize| {
            let magnitude = |weight: usize| grid.entry(index) >> (weight % 4 * 8 + weight / 4 * 4) & 7;
            (0..width).map(|weight| magnitude(weight) << (weight * magnitude_bits)).sum::<u32>()
        };
        let plane = |byte: usize| {
            let bytes: Vec<_> = (0..1 << grid.index_bits()).map(|index| (narrow(index) >> (8 * byte)) as i8).collect();
            bytes.chunks(1 << PERMUTE_BITS).map(<[i8]>::to_vec).collect()
        };
        let quad = |quad: usize| {
            // In each byte of the flag word, this bit belongs to the quad.
            let (flag, spare) = (quad % 2 * 4 + quad / 2, PERMUTE_BITS - magnitude_bits);
            let value = |index: usize| {
                table[index % (1 << magnitude_bits) + 8 * (index >> (magnitude_bits + flag % spare) & 1)]
            };
            let (source, first_bit) =
                if width == 8 { (quad % 2, quad / 2 * 8) } else { (quad / 4 * 2 + quad % 2, quad % 4 / 2 * 16) };
            let flag_shift = magnitude_bits as i32 - (flag - flag % spare) as i32;
            Quad { source, first_bit, flag_shift, table: (0..1 << PERMUTE_BITS).map(value).collect() }
        };
        Self {
            planes: (0..2).map(plane).collect(),
            words: GRANULE / width / 4,
            high_bits: grid.index_bits() - 8,
            quads: (0..GRANULE / 4).map(quad).collect(),
            magnitude_bits,
        }
    }

    /// The arguments of the template's function: the flag word, then each index word and its indices' high bits.
    pub fn arguments(&self, grid: Grid, decoder: &mut Decoder) -> Vec<Value> {
        let mut arguments = vec![decoder.flag_word(grid.flags())];
        for word in 0..self.words {
            let low = decoder.reader.code_word(decoder.graph, word);
            let header = decoder.layout.header(Role::IndexHigh);
            let high = header.map(|header| decoder.reader.field_bits(decoder.graph, header, 4 * word));
            arguments.extend([low, high.map_or(low, |(high, at)| decoder.graph.moved(high, at, 0, u32::MAX))]);
        }
        arguments
    }
}
