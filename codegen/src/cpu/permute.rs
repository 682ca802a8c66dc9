//! Codebooks through byte permutes. A gather fetches 16 entries, at the cost of about twenty other instructions; a
//! permute takes the 64 indices of a whole line, but searches only 64 or 128 entries and yields only a byte of each.
//!
//! An entry becomes 16 bits of magnitudes, in two *planes* of bytes. A quad's magnitudes are then spread to the bytes of
//! a word and joined with its flags, which gives *codes* of six bits for one more permute.

use ftgen_formats::{Field, Flags, GRANULE, Grid, Header, Integer, Role};
use serde::Serialize;

use super::print::Printer;
use crate::graph::{Decoder, Value};

const CODE_BITS: usize = 6;
const QUADS: usize = GRANULE / 4;
/// The entries within which a plane that is [`Plane::Steps`] changes once at most.
const RUN: usize = 16;

/// The context of `permute.ll.tera`.
#[derive(Serialize)]
pub struct Permutes {
    /// The entries that one permute searches.
    span: usize,
    planes: [Plane; 2],
    /// Index words in a granule; each has four indices.
    words: usize,
    high_bits: usize,
    /// Whether a quad's magnitudes lie in both planes.
    is_joined: bool,
    /// From one byte's magnitudes to the next one's, in an entry.
    step: usize,
    quads: Vec<Quad>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Plane {
    Whole {
        entries: Vec<i8>,
    },
    /// A sorted codebook's last weights seldom change. Each run has its first byte up to a place, and then its last.
    Steps {
        first: Vec<i8>,
        last: Vec<i8>,
        place: Vec<i8>,
    },
}

#[derive(Serialize)]
struct Quad {
    /// The vector that holds its magnitudes, and the bit of each lane from which its first code is taken.
    source: usize,
    first_bit: i32,
    /// The bits that a code takes from there. The others are flags, which this matrix moves to their places.
    mask: u8,
    flag_matrix: i64,
    /// Ignores the bits of other quads that come along.
    table: Vec<i8>,
}

/// How quads share the six bits of a code. LLVM computes equal codes, and equal moves of the flags, once.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// A code has this many bits of one quad's magnitude, and then the flags of several quads.
    Flags(usize),
    /// A code serves both quads of an entry, with two bits of magnitude and a flag for each.
    Octet,
}

/// A quad's place in its codes.
struct Seat {
    mask: u8,
    magnitude_bit: usize,
    flag_bit: usize,
    /// Quads with the same number have their flags moved together.
    flag_group: usize,
}

impl Sharing {
    fn of(grid: Grid) -> Self {
        match (grid.width(), grid.flags()) {
            (4, _) => Self::Flags(3),
            (_, Flags::PerWeight | Flags::EvenParity) => Self::Octet,
            // Keeping the last four weights together is worth more: their plane is in steps.
            _ => Self::Flags(2),
        }
    }

    fn magnitude_bits(self) -> usize {
        if let Self::Flags(bits) = self { bits } else { 2 }
    }

    fn bit_in_entry(self, weight: usize) -> usize {
        if let Self::Flags(bits) = self { weight * bits } else { weight % 4 * 4 + weight / 4 * 2 }
    }

    fn seat(self, quad: usize) -> Seat {
        match self {
            Self::Flags(bits) => {
                let room = CODE_BITS - bits;
                Seat { mask: (1 << bits) - 1, magnitude_bit: 0, flag_bit: bits + quad % room, flag_group: quad / room }
            }
            // Odd octets have their flags below their magnitudes, so that one move serves two octets.
            Self::Octet => {
                let (half, (magnitudes, flags)) = (quad % 2, [(0, 4), (2, 0)][quad / 2 % 2]);
                let magnitude_bit = magnitudes + 2 * half;
                Seat { mask: 0xf << magnitudes, magnitude_bit, flag_bit: flags + half, flag_group: quad / 4 }
            }
        }
    }

    /// For the prelude's `@move_bits`, whose byte `7 - i` makes bit `i`.
    fn flag_matrix(self, group: usize) -> i64 {
        let row = |quad: usize| {
            let (seat, stored_bit) = (self.seat(quad), quad % 2 * 4 + quad / 2);
            i64::from(seat.flag_group == group) << (stored_bit + 8 * (7 - seat.flag_bit))
        };
        (0..QUADS).map(row).fold(0, |matrix, row| matrix | row)
    }
}

impl Plane {
    fn new(entries: Vec<i8>) -> Self {
        let runs = || entries.chunks(RUN);
        let changes = |run: &[i8]| run.chunk_by(i8::eq).count() - 1;
        if runs().any(|run| changes(run) > 1) {
            return Self::Whole { entries };
        }
        Self::Steps {
            first: runs().map(|run| run[0]).collect(),
            last: runs().map(|run| run[RUN - 1]).collect(),
            place: runs().map(|run| run.partition_point(|&byte| byte == run[0]) as i8).collect(),
        }
    }
}

impl Permutes {
    /// `table` is the grid's, in the bytes that the dot product takes.
    pub fn new(grid: Grid, table: [i8; 16], span: usize) -> Self {
        let (width, sharing) = (grid.width(), Sharing::of(grid));
        let is_joined = sharing != Sharing::Flags(2);
        let narrow = |index: usize| {
            let magnitude = |weight: usize| grid.entry(index) >> (weight % 4 * 8 + weight / 4 * 4) & 7;
            (0..width).map(|weight| magnitude(weight) << sharing.bit_in_entry(weight)).sum::<u32>()
        };
        let plane =
            |byte| Plane::new((0..1 << grid.index_bits()).map(|index| (narrow(index) >> (8 * byte)) as i8).collect());
        let quad = |quad: usize| {
            let (seat, entry) = (sharing.seat(quad), 4 * quad / width);
            let value = |code: usize| {
                let magnitude = (code >> seat.magnitude_bit) % (1 << sharing.magnitude_bits());
                table[magnitude + 8 * (code >> seat.flag_bit & 1)]
            };
            let (source, bit) =
                if is_joined { (entry / 4 * 2 + entry % 2, entry % 4 / 2 * 16) } else { (quad % 2, 8 * entry) };
            Quad {
                source,
                first_bit: bit as i32 - seat.mask.trailing_zeros() as i32,
                mask: seat.mask,
                flag_matrix: sharing.flag_matrix(seat.flag_group),
                table: (0..1 << CODE_BITS).map(value).collect(),
            }
        };
        Self {
            span,
            planes: [0, 1].map(plane),
            words: GRANULE / width / 4,
            high_bits: grid.index_bits() - 8,
            is_joined,
            step: sharing.bit_in_entry(1),
            quads: (0..QUADS).map(quad).collect(),
        }
    }

    /// The values that [`Self::search`] is given: the flag word, then each index word and its indices' high bits.
    pub fn arguments(&self, grid: Grid, decoder: &mut Decoder) -> Vec<Value> {
        let mut arguments = vec![decoder.flag_word(grid.flags())];
        // Four indices' high bits are read as one value, which may straddle two words of the header.
        let field = Field::integer(Role::IndexHigh, Integer::new(4 * self.high_bits, 0), 4 * grid.width());
        let header = decoder.layout.header(Role::IndexHigh).map(|header| Header { field, ..*header });
        for word in 0..self.words {
            let low = decoder.reader.code_word(decoder.graph, word);
            let high = header.as_ref().map(|header| decoder.reader.field_bits(decoder.graph, header, word));
            arguments.extend([low, high.map_or(low, |(high, at)| decoder.graph.moved(high, at, 0, u32::MAX))]);
        }
        arguments
    }

    /// What a granule's quads are made from: the flag word, then two vectors of magnitudes for each index word.
    pub fn search(printer: &mut Printer, symbol: &str, arguments: &[String]) -> Vec<String> {
        let mut results = vec![arguments[0].clone()];
        for word in arguments[1..].chunks(2) {
            results.extend(printer.call_for_words(2, &format!("@{symbol}.search({})", word.join(", "))));
        }
        results
    }
}
