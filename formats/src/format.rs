//! The descriptor from which sizes, packing and every kernel's decoding follow.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{BLOCK, GRANULE, Grid, Result};

/// `weight = 2^unit_log2 * block_scale * scale * (value(code) - zero) - block_min * min`.
///
/// An absent scale is 1; an absent zero or min is 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Format {
    /// Lower-case letters, digits and underscores: it appears in symbols and file names.
    pub name: String,
    pub codes: Codes,
    pub fields: Vec<Field>,
    /// Lets tables and scales hold integers: FP4's 0.5 and 1.5 are 1 and 3 at a unit of one half.
    pub unit_log2: i32,
}

/// How a weight's own bits give its value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codes {
    Integer(Integer),
    /// Four bits pick a value.
    Table([i8; 16]),
    /// An index picks a run of magnitudes from the grid; each, with its flag as bit 3, picks from [`Grid::table`].
    Codebook(Grid),
    Float(Float),
}

/// `value = stored * step + offset`, with `stored` unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Integer {
    pub bits: usize,
    pub step: i32,
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Float {
    F32,
    F16,
    Bf16,
    /// Without its NaN: packing refuses code 0x7F, which would mean 480.
    E4m3,
    E5m2,
    /// `2^(stored - 127)`; for scales only.
    E8m0,
}

/// A value that a run of weights shares.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub role: Role,
    pub encoding: Encoding,
    /// Columns per value: a power of two up to a block.
    pub period: usize,
    /// One 32-bit value serves all rows of a tile.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// In E4M3 it is never negative: a reader flips the codes' signs instead.
    Scale,
    Min,
    Zero,
    BlockScale,
    BlockMin,
    /// A codebook index's bits above the low eight.
    IndexHigh,
    /// A granule's codebook flags; see [`Flags`].
    Flags,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    Integer(Integer),
    Float(Float),
}

/// How a granule's flag field widens to its *flag word*, in which bit `4 * nibble + octet` belongs to the weight in
/// that nibble of that octet's word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flags {
    /// 32 bits: the flag word itself.
    PerWeight,
    /// 28 bits: the top nibble is the XOR of the others.
    EvenParity,
    /// 4 bits, repeated in every nibble.
    PerOctet,
    /// 1 bit, repeated everywhere.
    PerGranule,
}

impl Flags {
    pub const fn bits(self) -> usize {
        match self {
            Self::PerWeight => 32,
            Self::EvenParity => 28,
            Self::PerOctet => 4,
            Self::PerGranule => 1,
        }
    }
}

impl Role {
    pub const COUNT: usize = Self::Flags as usize + 1;
}

impl Integer {
    pub const fn new(bits: usize, offset: i32) -> Self {
        Self { bits, step: 1, offset }
    }

    pub const fn value(self, stored: u32) -> i32 {
        stored as i32 * self.step + self.offset
    }

    /// The largest stored number.
    pub const fn mask(self) -> u32 {
        u32::MAX >> (32 - self.bits)
    }
}

impl Float {
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4m3 | Self::E5m2 | Self::E8m0 => 8,
        }
    }

    /// The bits that are all set in a NaN or an infinity, and in nothing else.
    pub(crate) const fn non_finite_bits(self) -> u32 {
        match self {
            Self::F32 => 0x7f80_0000,
            Self::F16 => 0x7c00,
            Self::Bf16 => 0x7f80,
            Self::E4m3 => 0x7f,
            Self::E5m2 => 0x7c,
            Self::E8m0 => 0xff,
        }
    }

    pub fn value(self, stored: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(stored),
            Self::F16 => half::f16::from_bits(stored as u16).to_f32(),
            Self::Bf16 => f32::from_bits(stored << 16),
            Self::E4m3 => 256.0 * Self::F16.value((stored & 0x80) << 8 | (stored & 0x7f) << 7),
            Self::E5m2 => Self::F16.value(stored << 8),
            Self::E8m0 => f32::from_bits(if stored == 0 { 1 << 22 } else { stored << 23 }),
        }
    }
}

impl Encoding {
    pub const fn bits(self) -> usize {
        match self {
            Self::Integer(integer) => integer.bits,
            Self::Float(float) => float.bits(),
        }
    }

    pub fn value(self, stored: u32) -> f32 {
        match self {
            Self::Integer(integer) => integer.value(stored) as f32,
            Self::Float(float) => float.value(stored),
        }
    }
}

impl Field {
    pub const fn integer(role: Role, integer: Integer, period: usize) -> Self {
        Self { role, encoding: Encoding::Integer(integer), period, shared: false }
    }

    pub const fn float(role: Role, float: Float, period: usize) -> Self {
        Self { role, encoding: Encoding::Float(float), period, shared: false }
    }

    /// Values in a full block.
    pub const fn count(&self) -> usize {
        self.count_in(BLOCK)
    }

    /// Values that this many columns need. A shift, because packing asks for every row of every block.
    pub(crate) const fn count_in(&self, columns: usize) -> usize {
        (columns + self.period - 1) >> self.period.trailing_zeros()
    }
}

impl Codes {
    /// The 32-bit words that a granule's codes fill in each row. For a codebook they hold the indices' low bytes.
    pub const fn words(self) -> usize {
        match self {
            Self::Integer(integer) => integer.bits,
            Self::Table(_) => 4,
            Self::Codebook(grid) => GRANULE / grid.width() / 4,
            Self::Float(float) => float.bits(),
        }
    }
}

impl Format {
    pub fn field(&self, role: Role) -> Option<&Field> {
        self.fields.iter().find(|field| field.role == role)
    }

    /// Whether kernels multiply it by float activations rather than int8 ones.
    pub fn is_float(&self) -> bool {
        matches!(self.codes, Codes::Float(_))
    }

    /// Bits per weight, without padding.
    pub fn bits_per_weight(&self) -> f64 {
        let own = self.fields.iter().filter(|field| !field.shared);
        self.codes.words() as f64 + own.map(|field| field.encoding.bits() as f64 / field.period as f64).sum::<f64>()
    }

    /// Refuses what layouts and kernels do not handle. A descriptor may come from a file.
    pub fn validate(&self) -> Result<()> {
        let name = &self.name;
        let plain = name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'_');
        require!(plain && (1..=40).contains(&name.len()), "{name:?} is no format name");
        require!(self.unit_log2.unsigned_abs() <= 16, "format {name} has a unit out of range");
        let fits_int8 = |integer: Integer| {
            (1..=8).contains(&integer.bits)
                && (1..=2).contains(&integer.step)
                && (-128..=1).contains(&integer.offset)
                && integer.value(integer.mask()) <= 256
        };
        match self.codes {
            Codes::Integer(integer) => require!(fits_int8(integer), "format {name} has codes wider than a byte"),
            Codes::Float(float) => require!(float != Float::E8m0, "format {name} has unsigned float codes"),
            Codes::Codebook(grid) => {
                let present = grid.fields().all(|needed| self.fields.contains(&needed));
                require!(present, "format {name} lacks its codebook's fields");
            }
            Codes::Table(_) => {}
        }
        for field in &self.fields {
            let Field { role, period, .. } = *field;
            let sub_block = period.is_power_of_two() && (16..=BLOCK).contains(&period);
            let small = matches!(field.encoding, Encoding::Integer(integer) if fits_int8(integer));
            let number = small || matches!(field.encoding, Encoding::Float(_));
            let valid = match role {
                Role::Scale => sub_block && number,
                Role::Min => sub_block && number && !self.is_float(),
                Role::Zero => sub_block && small && matches!(self.codes, Codes::Integer(_)),
                Role::BlockScale | Role::BlockMin => period == BLOCK && number,
                Role::IndexHigh | Role::Flags => {
                    matches!(self.codes, Codes::Codebook(grid) if grid.fields().any(|own| own == *field))
                }
            };
            let once = self.fields.iter().filter(|other| other.role == role).count() == 1;
            let shareable = !field.shared || (field.encoding.bits() == 32 && period >= GRANULE);
            require!(valid && once && shareable, "format {name}: a {role:?} per {period} columns is not supported");
        }
        Ok(())
    }
}
