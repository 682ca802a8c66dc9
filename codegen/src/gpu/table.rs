//! The values of 4-bit codes, as `gpu/look_up.cu.tera` takes them.

use ftgen_formats::{Codes, Grid};

pub struct Table {
    /// What makes the entries unsigned. It is a power of two, so a product with it is exact.
    pub centre: i32,
    /// The template's arguments: the entries plus the centre, four to a word.
    pub words: String,
}

impl Table {
    /// `None` if the codes are not looked up.
    pub fn of(codes: Codes) -> Option<Self> {
        let (entries, half) = match codes {
            Codes::Table(entries) => (entries, 8),
            Codes::Codebook(grid) => (grid.table(), 1 << flag_bit(grid)),
            Codes::Integer(_) | Codes::Float(_) => return None,
        };
        let centre = i32::from(entries.into_iter().fold(0, i8::min).unsigned_abs().next_power_of_two());
        let kept = entries[..half].iter().chain(&entries[8..][..half]);
        let raised: Vec<_> = kept.map(|&entry| (i32::from(entry) + centre) as u8).collect();
        let word = |&bytes: &[u8; 4]| format!("{:#010x}", u32::from_le_bytes(bytes));
        Some(Self { centre, words: raised.as_chunks().0.iter().map(word).collect::<Vec<_>>().join(", ") })
    }
}

/// A codebook's entries, or none for other codes.
pub fn grid_entries(codes: Codes) -> Vec<u32> {
    match codes {
        Codes::Codebook(grid) => (0..1 << grid.index_bits()).map(|index| grid.entry(index)).collect(),
        _ => Vec::new(),
    }
}

/// The bit of a 4-bit code that holds the flag. With four magnitudes or fewer, three bits do: half the work to look up.
pub fn flag_bit(grid: Grid) -> usize {
    if (0..1 << grid.index_bits()).all(|index| grid.entry(index) & 0x4444_4444 == 0) { 2 } else { 3 }
}
