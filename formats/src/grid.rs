//! The codebooks of the IQ formats. The grids are facts of those formats, which ggml defines;
//! `grids/derive.py` recovers them by decoding probe blocks.

use serde::{Deserialize, Serialize};

use crate::{Field, Flags, GRANULE, Integer, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grid {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

struct Facts {
    entries: &'static [u8],
    width: usize,
    flags: Flags,
    table: [i8; 16],
}

/// A set flag negates.
const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let mut table = [0; 16];
    let mut i = 0;
    while i < 8 {
        (table[i], table[i + 8]) = (magnitudes[i], -magnitudes[i]);
        i += 1;
    }
    table
}

/// -1, 0 and 1 in eighths, shifted up by one, or down where the flag is set.
const IQ1: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const IQ2: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ3_XXS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_S: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);
static IQ1_ENTRIES: &[u8] = include_bytes!("../grids/iq1_s.bin");

impl Grid {
    const fn facts(self) -> Facts {
        let (entries, width, flags, table): (&[u8], _, _, _) = match self {
            Self::Iq1S => (IQ1_ENTRIES, 8, Flags::PerGranule, IQ1),
            Self::Iq1M => (IQ1_ENTRIES, 8, Flags::PerOctet, IQ1),
            Self::Iq2Xxs => (include_bytes!("../grids/iq2_xxs.bin"), 8, Flags::EvenParity, IQ2),
            Self::Iq2Xs => (include_bytes!("../grids/iq2_xs.bin"), 8, Flags::EvenParity, IQ2),
            Self::Iq2S => (include_bytes!("../grids/iq2_s.bin"), 8, Flags::PerWeight, IQ2),
            Self::Iq3Xxs => (include_bytes!("../grids/iq3_xxs.bin"), 4, Flags::EvenParity, IQ3_XXS),
            Self::Iq3S => (include_bytes!("../grids/iq3_s.bin"), 4, Flags::PerWeight, IQ3_S),
        };
        Facts { entries, width, flags, table }
    }

    /// Weights per index: 4 or 8.
    pub const fn width(self) -> usize {
        self.facts().width
    }

    pub const fn flags(self) -> Flags {
        self.facts().flags
    }

    /// The value of each magnitude (bits 0 to 2) and flag (bit 3).
    pub const fn table(self) -> [i8; 16] {
        self.facts().table
    }

    pub const fn index_bits(self) -> usize {
        (self.facts().entries.len() / 4).ilog2() as usize
    }

    /// The magnitudes of an index, placed like 4-bit codes: weight `j` in the low nibble of byte `j`, and weight
    /// `4 + j` in its high nibble.
    pub fn entry(self, index: usize) -> u32 {
        u32::from_le_bytes(self.facts().entries.as_chunks().0[index])
    }

    /// The fields that every format with this codebook has.
    pub fn fields(self) -> impl Iterator<Item = Field> {
        let flags = Field::integer(Role::Flags, Integer::new(self.flags().bits(), 0), GRANULE);
        let high = Field::integer(Role::IndexHigh, Integer::new(self.index_bits() - 8, 0), self.width());
        [flags, high].into_iter().filter(|field| field.encoding.bits() > 0)
    }
}
