//! The meeting point of readers and the packer: one row's block as plain numbers.

use crate::{BLOCK, Role};

/// The stored (not decoded) numbers of 256 columns of a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Fields {
    /// In column order: a byte per code of up to 8 bits, little-endian floats, or each codebook index's low byte.
    pub codes: [u8; 4 * BLOCK],
    values: [[u32; BLOCK / 4]; Role::COUNT],
}

impl Default for Fields {
    fn default() -> Self {
        Self { codes: [0; 4 * BLOCK], values: [[0; BLOCK / 4]; Role::COUNT] }
    }
}

/// A field's values, in column order.
impl std::ops::Index<Role> for Fields {
    type Output = [u32; BLOCK / 4];

    fn index(&self, role: Role) -> &Self::Output {
        &self.values[role as usize]
    }
}

impl std::ops::IndexMut<Role> for Fields {
    fn index_mut(&mut self, role: Role) -> &mut Self::Output {
        &mut self.values[role as usize]
    }
}

/// One matrix of one expert, as a checkpoint stores it.
pub trait Source {
    /// Fills the codes and fields of the row's block. Bits above a number's width, and numbers past a short block's
    /// end, are ignored. The columns of a permuted matrix are counted in [`Source::column_order`].
    fn read(&self, row: usize, block: usize, fields: &mut Fields);

    /// Asked for row 0 alone unless the factor is per row.
    fn factor(&self, _row: usize) -> f32 {
        1.0
    }

    fn bias(&self, _row: usize) -> f32 {
        0.0
    }

    /// For a permuted matrix, the input that each stored column multiplies.
    fn column_order(&self) -> &[u16] {
        &[]
    }
}

/// The flag word of a granule whose column `j` has its flag in bit `j`; see [`crate::Flags`].
pub(crate) fn sign_flags(by_column: u32) -> u32 {
    static OF_FIRST_OCTET: [u32; 256] = {
        let (mut words, mut signs) = ([0; 256], 1usize);
        while signs < 256 {
            words[signs] = words[signs & (signs - 1)] | 1 << flag_bit(signs.trailing_zeros() as usize);
            signs += 1;
        }
        words
    };
    (0..4).fold(0, |word, octet| word | OF_FIRST_OCTET[usize::from(by_column.to_le_bytes()[octet])] << octet)
}

pub(crate) const fn flag_bit(column: usize) -> usize {
    let (octet, nibble) = (column / 8, 2 * (column % 4) + column % 8 / 4);
    4 * nibble + octet
}
