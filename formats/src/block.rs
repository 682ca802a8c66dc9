//! Where each field of a block lies. A block is 16 rows by 256 columns:
//!
//! ```text
//! line (64 bytes)  | row 0: u32 | row 1: u32 | ... | row 15: u32 |
//!
//! block            | shared values | header lines | granule 0: code lines | ... | granule 7: code lines |
//! ```
//!
//! Each row's header is one little-endian bit string, cut into words, that holds an array for each field. Its last
//! line may be narrow: 16 or 8 bits a row. Shared values are plain u32s, padded to a sector. A short block has the whole
//! header and fewer granules.
//!
//! Codes of up to 8 bits go in *quads*: four neighbouring columns at the same bits of a word's four bytes, so that a
//! shift and a mask give the operand of a 4-way dot product. Wider codes and codebook indices lie in column order.

use std::cmp::Reverse;

use crate::{BLOCK, Field, Format, GRANULE, LINE_BYTES, Role, TILE_ROWS};

/// The unit in which GPUs read memory, and an AVX2 vector.
pub(crate) const SECTOR_BYTES: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct BlockLayout {
    pub headers: Vec<Header>,
    /// The lines that hold the header's bit string, word by word.
    pub header_lines: Vec<Line>,
    /// Where granule 0's code lines start.
    pub codes_offset: usize,
    pub granule_bytes: usize,
    /// For codes of up to 8 bits, the pieces of each of a granule's eight quads, low bits first.
    pub quads: Vec<Vec<Piece>>,
}

/// A field's array. Value `i` starts at bit `first_bit + i * bits` of the row's header, or of the block if shared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub field: Field,
    pub first_bit: usize,
}

/// `bytes` (1, 2 or 4) from each row of a tile, side by side, at `offset` in the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub offset: usize,
    pub bytes: usize,
}

/// `bits` bits from `shift` up, in each byte of one of a granule's code words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub word: usize,
    pub shift: usize,
    pub bits: usize,
}

impl Piece {
    /// The piece's bits in all four bytes, once shifted down.
    pub const fn mask(self) -> u32 {
        ((1 << self.bits) - 1) * 0x0101_0101
    }
}

impl BlockLayout {
    pub fn new(format: &Format) -> Self {
        let size = |field: &Field| field.count() * field.encoding.bits();
        let mut fields = format.fields.clone();
        // Arrays of whole words go first, so that no float straddles two words.
        fields.sort_by_key(|field| Reverse(size(field).trailing_zeros().min(5)));
        let (mut own_bits, mut shared_bits) = (0, 0);
        let place = |field: Field| {
            let next = if field.shared { &mut shared_bits } else { &mut own_bits };
            *next += size(&field);
            Header { field, first_bit: *next - size(&field) }
        };
        let headers = fields.into_iter().map(place).collect();

        let words = format.codes.words();
        let mut offset = (shared_bits / 8).next_multiple_of(SECTOR_BYTES);
        let mut header_lines = Vec::new();
        for bits in (0..own_bits).step_by(32).map(|start| own_bits - start) {
            // A byte-wide line breaks sector alignment: worth it only where padding would cost over 2.5%.
            let bytes = match bits {
                17.. => 4,
                ..=8 if 40 * (16 - bits) > words * BLOCK => 1,
                _ => 2,
            };
            header_lines.push(Line { offset, bytes });
            offset += bytes * TILE_ROWS;
        }
        let in_quads = words <= 8 && !matches!(format.codes, crate::Codes::Codebook(_));
        let quads = if in_quads { place_quads(words) } else { Vec::new() };
        Self { headers, header_lines, codes_offset: offset, granule_bytes: words * LINE_BYTES, quads }
    }

    /// Bytes of a block of this many granules; a full one has eight.
    pub const fn bytes(&self, granules: usize) -> usize {
        self.codes_offset + granules * self.granule_bytes
    }

    /// Bytes from one block of a tile to the next.
    pub const fn stride(&self) -> usize {
        self.bytes(BLOCK / GRANULE)
    }

    pub fn header(&self, role: Role) -> Option<&Header> {
        self.headers.iter().find(|header| header.field.role == role)
    }

    pub const fn code_line(&self, granule: usize, word: usize) -> Line {
        Line { offset: self.bytes(granule) + word * LINE_BYTES, bytes: 4 }
    }
}

fn place_quads(bits: usize) -> Vec<Vec<Piece>> {
    let mut quads = vec![Vec::new(); GRANULE / 4];
    quad_pieces(bits).into_iter().flatten().for_each(|(quad, piece)| quads[quad].push(piece));
    quads
}

/// Each quad's pieces, low bits first. Every word takes as many whole quads as fit; the other quads are built from the
/// bits left at the words' tops. Seven bits need the most pieces.
pub(crate) const fn quad_pieces(bits: usize) -> [Option<(usize, Piece)>; 14] {
    let whole = 8 / bits;
    let (mut pieces, mut count) = ([None; 14], 0);
    while count < bits * whole {
        pieces[count] = Some((count, Piece { word: count / whole, shift: count % whole * bits, bits }));
        count += 1;
    }
    let (mut quad, mut missing, mut word, mut shift) = (count, bits, 0, whole * bits);
    while quad < GRANULE / 4 {
        let taken = if missing < 8 - shift { missing } else { 8 - shift };
        pieces[count] = Some((quad, Piece { word, shift, bits: taken }));
        count += 1;
        (quad, missing) = if taken == missing { (quad + 1, bits) } else { (quad, missing - taken) };
        (word, shift) = if shift + taken == 8 { (word + 1, whole * bits) } else { (word, shift + taken) };
    }
    pieces
}
