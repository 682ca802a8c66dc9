//! Readers of the block types that GGUF files hold. The layouts are facts of those types, which ggml defines.

use crate::Fields;
use crate::Role::{BlockMin, BlockScale, Flags, IndexHigh, Min, Scale};
use crate::array::expand;
use crate::fields::sign_flags;

/// A type whose blocks each hold the codes and scales of a run of columns.
#[derive(Debug)]
pub struct GgmlType {
    pub id: u32,
    /// Its descriptor's name in the catalog.
    pub format: &'static str,
    pub columns: usize,
    pub bytes: usize,
    /// Reads a stored block, which is that many blocks into ftgen's 256 columns.
    read: fn(&[u8], usize, &mut Fields),
}

const fn row(
    id: u32,
    format: &'static str,
    [columns, bytes]: [usize; 2],
    read: fn(&[u8], usize, &mut Fields),
) -> GgmlType {
    GgmlType { id, format, columns, bytes, read }
}

impl GgmlType {
    #[rustfmt::skip]
    pub const ALL: &[Self] = &[
        row(2,  "q4_0",    [32, 18],   nibbles_under_a_scale),
        row(3,  "q4_1",    [32, 20],   q4_1),
        row(6,  "q5_0",    [32, 22],   q5_0),
        row(7,  "q5_1",    [32, 24],   q5_1),
        row(8,  "q8_0",    [32, 34],   q8_0),
        row(10, "q2_k",    [256, 84],  q2_k),
        row(11, "q3_k",    [256, 110], q3_k),
        row(12, "q4_k",    [256, 144], q4_k),
        row(13, "q5_k",    [256, 176], q5_k),
        row(14, "q6_k",    [256, 210], q6_k),
        row(16, "iq2_xxs", [256, 66],  iq2_xxs),
        row(17, "iq2_xs",  [256, 74],  iq2_xs),
        row(18, "iq3_xxs", [256, 98],  iq3_xxs),
        row(19, "iq1_s",   [256, 50],  iq1_s),
        row(20, "iq4_nl",  [32, 18],   nibbles_under_a_scale),
        row(21, "iq3_s",   [256, 110], iq3_s),
        row(22, "iq2_s",   [256, 82],  iq2_s),
        row(23, "iq4_xs",  [256, 136], iq4_xs),
        row(29, "iq1_m",   [256, 56],  iq1_m),
        row(34, "tq1_0",   [256, 54],  tq1_0),
        row(35, "tq2_0",   [256, 66],  tq2_0),
        row(39, "mxfp4",   [32, 17],   mxfp4),
        row(40, "nvfp4",   [64, 36],   nvfp4),
        row(41, "q1_0",    [128, 18],  bit_string_under_a_scale::<1, 128>),
        row(42, "q2_0",    [64, 18],   bit_string_under_a_scale::<2, 64>),
    ];

    /// Ollama's first files of gpt-oss give MXFP4 an id that ggml had retired, and pair neighbouring codes.
    pub const OLLAMA_MXFP4: Self = row(4, "mxfp4", [32, 17], mxfp4_in_pairs);

    /// Reads the stored blocks that make up to 256 columns.
    pub(crate) fn read(&self, blocks: &[u8], fields: &mut Fields) {
        blocks.chunks_exact(self.bytes).enumerate().for_each(|(index, block)| (self.read)(block, index, fields));
    }
}

const F16_SIGN: u32 = 0x8000;

fn half(block: &[u8], offset: usize) -> u32 {
    u16::from_le_bytes([block[offset], block[offset + 1]]).into()
}

fn word(block: &[u8], offset: usize) -> u32 {
    half(block, offset) | half(block, offset + 2) << 16
}

/// Each run of `RUN` bytes gives `8 / BITS` runs of codes: its bytes' lowest bits first, then their next bits.
fn planes<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u8], join: impl Fn(u8, u8) -> u8) {
    let (runs, codes) = (bytes.as_chunks::<RUN>().0, codes.as_chunks_mut::<RUN>().0);
    for (&run, codes) in runs.iter().zip(codes.chunks_exact_mut(8 / BITS)) {
        for (plane, codes) in codes.iter_mut().enumerate() {
            *codes = std::array::from_fn(|j| join(codes[j], run[j] >> (plane * BITS) & ((1 << BITS) - 1)));
        }
    }
}

fn low_bits<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u8]) {
    planes::<BITS, RUN>(bytes, codes, |_, bits| bits);
}

/// Adds planes above the `shift` bits that the codes already have.
fn high_bits<const BITS: usize, const RUN: usize>(bytes: &[u8], shift: u32, codes: &mut [u8]) {
    planes::<BITS, RUN>(bytes, codes, |code, bits| code | bits << shift);
}

/// Widens a little-endian string of `BITS`-bit numbers.
fn numbers<const BITS: usize>(bytes: &[u8], values: &mut [u32]) {
    for (&byte, values) in bytes.iter().zip(values.chunks_exact_mut(8 / BITS)) {
        for (place, value) in values.iter_mut().enumerate() {
            *value = u32::from(byte) >> (place * BITS) & ((1 << BITS) - 1);
        }
    }
}

fn bit_string_under_a_scale<const BITS: usize, const COLUMNS: usize>(block: &[u8], index: usize, fields: &mut Fields) {
    fields[Scale][index] = half(block, 0);
    expand(&block[2..], BITS, &mut fields.codes[COLUMNS * index..][..COLUMNS]);
}

/// The scale opens the block, and the low four bits of its 32 codes close it.
fn nibbles_under_a_scale(block: &[u8], index: usize, fields: &mut Fields) {
    fields[Scale][index] = half(block, 0);
    low_bits::<4, 16>(&block[block.len() - 16..], &mut fields.codes[32 * index..]);
}

fn q4_1(block: &[u8], index: usize, fields: &mut Fields) {
    nibbles_under_a_scale(block, index, fields);
    // The type adds its min, and the descriptor subtracts one.
    fields[Min][index] = half(block, 2) ^ F16_SIGN;
}

fn add_fifth_bits(bits: &[u8], codes: &mut [u8]) {
    let mut fifth = [0; 32];
    expand(&bits[..4], 1, &mut fifth);
    codes[..32].iter_mut().zip(fifth).for_each(|(code, bit)| *code |= bit << 4);
}

fn q5_0(block: &[u8], index: usize, fields: &mut Fields) {
    nibbles_under_a_scale(block, index, fields);
    add_fifth_bits(&block[2..], &mut fields.codes[32 * index..]);
}

fn q5_1(block: &[u8], index: usize, fields: &mut Fields) {
    q4_1(block, index, fields);
    add_fifth_bits(&block[4..], &mut fields.codes[32 * index..]);
}

fn q8_0(block: &[u8], index: usize, fields: &mut Fields) {
    fields[Scale][index] = half(block, 0);
    fields.codes[32 * index..][..32].iter_mut().zip(&block[2..34]).for_each(|(code, byte)| *code = byte ^ 0x80);
}

fn mxfp4(block: &[u8], index: usize, fields: &mut Fields) {
    fields[Scale][index] = block[0].into();
    low_bits::<4, 16>(&block[1..17], &mut fields.codes[32 * index..]);
}

fn mxfp4_in_pairs(block: &[u8], index: usize, fields: &mut Fields) {
    fields[Scale][index] = block[0].into();
    expand(&block[1..17], 4, &mut fields.codes[32 * index..][..32]);
}

fn nvfp4(block: &[u8], index: usize, fields: &mut Fields) {
    for (scale, &byte) in fields[Scale][4 * index..].iter_mut().zip(&block[..4]) {
        // The type ignores a scale's sign, and reads the positive NaN as zero. Packing refuses the negative one.
        *scale = if byte == 0x7f { 0 } else { u32::from(byte & 0x7f) };
    }
    low_bits::<4, 8>(&block[4..36], &mut fields.codes[64 * index..]);
}

fn q2_k(block: &[u8], _: usize, fields: &mut Fields) {
    for (group, &byte) in block[..16].iter().enumerate() {
        (fields[Scale][group], fields[Min][group]) = ((byte & 15).into(), (byte >> 4).into());
    }
    low_bits::<2, 32>(&block[16..80], &mut fields.codes);
    (fields[BlockScale][0], fields[BlockMin][0]) = (half(block, 80), half(block, 82));
}

fn q3_k(block: &[u8], _: usize, fields: &mut Fields) {
    low_bits::<2, 32>(&block[32..96], &mut fields.codes);
    high_bits::<1, 32>(&block[..32], 2, &mut fields.codes);
    let mut scales = [0; 16];
    low_bits::<4, 8>(&block[96..104], &mut scales);
    high_bits::<2, 4>(&block[104..108], 4, &mut scales);
    numbers::<8>(&scales, &mut fields[Scale]);
    fields[BlockScale][0] = half(block, 108);
}

/// Q5_K has the same header, and also ends in the codes' low nibbles.
fn q4_k(block: &[u8], _: usize, fields: &mut Fields) {
    (fields[BlockScale][0], fields[BlockMin][0]) = (half(block, 0), half(block, 2));
    // Groups 0 to 3 have a byte each. The others have a nibble, under the top two bits of those bytes.
    for (role, own, nibbles) in [(Scale, word(block, 4), word(block, 12)), (Min, word(block, 8), word(block, 12) >> 4)]
    {
        let joined = u64::from(own & 0x3f3f_3f3f) | u64::from(nibbles & 0x0f0f_0f0f | own >> 2 & 0x3030_3030) << 32;
        numbers::<8>(&joined.to_le_bytes(), &mut fields[role]);
    }
    low_bits::<4, 32>(&block[block.len() - 128..], &mut fields.codes);
}

fn q5_k(block: &[u8], index: usize, fields: &mut Fields) {
    q4_k(block, index, fields);
    high_bits::<1, 32>(&block[16..48], 4, &mut fields.codes);
}

fn q6_k(block: &[u8], _: usize, fields: &mut Fields) {
    low_bits::<4, 64>(&block[..128], &mut fields.codes);
    high_bits::<2, 32>(&block[128..192], 4, &mut fields.codes);
    fields[Scale].iter_mut().zip(&block[192..208]).for_each(|(scale, byte)| *scale = (byte ^ 0x80).into());
    fields[BlockScale][0] = half(block, 208);
}

fn iq4_xs(block: &[u8], _: usize, fields: &mut Fields) {
    fields[BlockScale][0] = half(block, 0);
    let (high, low) = (half(block, 2), word(block, 4));
    (0..8).for_each(|granule| fields[Scale][granule] = low >> (4 * granule) & 15 | (high >> (2 * granule) & 3) << 4);
    low_bits::<4, 16>(&block[8..136], &mut fields.codes);
}

/// A byte is a fraction whose base-3 digits, first to last, belong to successive runs.
fn tq1_0(block: &[u8], _: usize, fields: &mut Fields) {
    let mut column = 0;
    for (run, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for shift in (0..digits).map(|digit| 3u8.pow(digit)) {
            let codes = fields.codes[column..].iter_mut().zip(run);
            codes.for_each(|(code, byte)| *code = ((u16::from(byte.wrapping_mul(shift)) * 3) >> 8) as u8);
            column += run.len();
        }
    }
    fields[BlockScale][0] = half(block, 52);
}

fn tq2_0(block: &[u8], _: usize, fields: &mut Fields) {
    low_bits::<2, 32>(&block[..64], &mut fields.codes);
    fields[BlockScale][0] = half(block, 64);
}

/// The flags of four octets that each store seven signs; the eighth follows from parity.
fn seven_sign_flags(signs: impl Fn(usize) -> u32) -> u32 {
    sign_flags((0..4).fold(0, |by_column, octet| by_column | (signs(octet) & 0x7f) << (8 * octet)))
}

fn signs_under_a_scale(word: u32, granule: usize, fields: &mut Fields) {
    fields[Flags][granule] = seven_sign_flags(|octet| word >> (7 * octet));
    fields[Scale][granule] = word >> 28;
}

fn iq2_xxs(block: &[u8], _: usize, fields: &mut Fields) {
    fields[BlockScale][0] = half(block, 0);
    for (granule, bytes) in block[2..].as_chunks::<8>().0.iter().enumerate() {
        fields.codes[4 * granule..][..4].copy_from_slice(&bytes[..4]);
        signs_under_a_scale(word(bytes, 4), granule, fields);
    }
}

fn iq2_xs(block: &[u8], _: usize, fields: &mut Fields) {
    fields[BlockScale][0] = half(block, 0);
    for (octet, &[low, high]) in block[2..66].as_chunks().0.iter().enumerate() {
        (fields.codes[octet], fields[IndexHigh][octet]) = (low, (high & 1).into());
    }
    for granule in 0..8 {
        fields[Flags][granule] = seven_sign_flags(|octet| half(block, 2 + 8 * granule + 2 * octet) >> 9);
    }
    numbers::<4>(&block[66..74], &mut fields[Scale]);
}

/// The block's scale, then the low bytes of this many indices.
fn open_codebook_block(block: &[u8], indices: usize, fields: &mut Fields) {
    fields[BlockScale][0] = half(block, 0);
    fields.codes[..indices].copy_from_slice(&block[2..2 + indices]);
}

fn read_signs(signs: &[u8], fields: &mut Fields) {
    (0..8).for_each(|granule| fields[Flags][granule] = sign_flags(word(signs, 4 * granule)));
}

fn iq2_s(block: &[u8], _: usize, fields: &mut Fields) {
    open_codebook_block(block, 32, fields);
    read_signs(&block[34..66], fields);
    numbers::<2>(&block[66..74], &mut fields[IndexHigh]);
    numbers::<4>(&block[74..82], &mut fields[Scale]);
}

fn iq3_xxs(block: &[u8], _: usize, fields: &mut Fields) {
    open_codebook_block(block, 64, fields);
    (0..8).for_each(|granule| signs_under_a_scale(word(block, 66 + 4 * granule), granule, fields));
}

fn iq3_s(block: &[u8], _: usize, fields: &mut Fields) {
    open_codebook_block(block, 64, fields);
    numbers::<1>(&block[66..74], &mut fields[IndexHigh]);
    read_signs(&block[74..106], fields);
    numbers::<4>(&block[106..110], &mut fields[Scale]);
}

fn iq1_s(block: &[u8], _: usize, fields: &mut Fields) {
    open_codebook_block(block, 32, fields);
    for granule in 0..8 {
        let bits = half(block, 34 + 2 * granule);
        (0..4).for_each(|octet| fields[IndexHigh][4 * granule + octet] = bits >> (3 * octet) & 7);
        (fields[Scale][granule], fields[Flags][granule]) = (bits >> 12 & 7, bits >> 15);
    }
}

fn iq1_m(block: &[u8], _: usize, fields: &mut Fields) {
    fields.codes[..32].copy_from_slice(&block[..32]);
    // An octet's nibble is its index's three high bits under its flag.
    numbers::<4>(&block[32..48], &mut fields[IndexHigh]);
    for granule in 0..8 {
        let nibbles = half(block, 32 + 2 * granule);
        fields[Flags][granule] = (0..4).fold(0, |flags, octet| flags | (nibbles >> (4 * octet + 3) & 1) << octet);
    }
    // Four 16-bit words each hold four scales under a nibble of the block's scale.
    fields[BlockScale][0] = 0;
    for quarter in 0..4 {
        let bits = half(block, 48 + 2 * quarter);
        (0..4).for_each(|group| fields[Scale][4 * quarter + group] = bits >> (3 * group) & 7);
        fields[BlockScale][0] |= bits >> 12 << (4 * quarter);
    }
}
