//! The named formats: one descriptor each.

use crate::Float::{Bf16, E4m3, E5m2, E8m0, F16, F32};
use crate::Role::{BlockMin, BlockScale, Min, Scale, Zero};
use crate::{BLOCK, Codes, Factor, Field, Float, Format, FormatError, Grid, Integer, MatrixSpec, Result};

/// E2M1 in halves.
const FP4: Codes = Codes::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);
const IQ4: Codes = Codes::Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

const BLOCK_SCALE: Field = Field::float(BlockScale, F16, BLOCK);
const BLOCK_MIN: Field = Field::float(BlockMin, F16, BLOCK);

const fn int(bits: usize, offset: i32) -> Codes {
    Codes::Integer(Integer::new(bits, offset))
}

const fn scale(float: Float, period: usize) -> Field {
    Field::float(Scale, float, period)
}

const fn int_scale(bits: usize, offset: i32, period: usize) -> Field {
    Field::integer(Scale, Integer::new(bits, offset), period)
}

/// `2 * stored + 1`.
const fn odd_scale(bits: usize, period: usize) -> Field {
    Field::integer(Scale, Integer { bits, step: 2, offset: 1 }, period)
}

const fn int_min(bits: usize, period: usize) -> Field {
    Field::integer(Min, Integer::new(bits, 0), period)
}

/// Name, codes, fields, unit, and the factor that checkpoints in that format have.
type Row = (&'static str, Codes, &'static [Field], i32, Factor);

#[rustfmt::skip]
const ROWS: &[Row] = &[
    ("f32",       Codes::Float(F32),  &[], 0, Factor::None),
    ("f16",       Codes::Float(F16),  &[], 0, Factor::None),
    ("bf16",      Codes::Float(Bf16), &[], 0, Factor::None),
    ("fp8_e4m3",  Codes::Float(E4m3), &[], 0, Factor::PerRow),
    ("fp8_e5m2",  Codes::Float(E5m2), &[], 0, Factor::PerRow),
    ("fp8_block", Codes::Float(E4m3), &[Field { shared: true, ..scale(F32, 128) }], 0, Factor::None),
    ("mxfp8",     Codes::Float(E4m3), &[scale(E8m0, 32)], 0, Factor::None),
    ("mxfp4",     FP4, &[scale(E8m0, 32)], -1, Factor::None),
    ("nvfp4",     FP4, &[scale(E4m3, 16)], -1, Factor::PerMatrix),
    ("int2_sym",  int(2, -2),   &[scale(F16, 128)], 0, Factor::None),
    ("int3_sym",  int(3, -4),   &[scale(F16, 128)], 0, Factor::None),
    ("int4_sym",  int(4, -8),   &[scale(F16, 128)], 0, Factor::None),
    ("int8_sym",  int(8, -128), &[scale(F16, 128)], 0, Factor::None),
    ("int2_asym", int(2, 0), &[scale(F16, 128), Field::integer(Zero, Integer::new(2, 0), 128)], 0, Factor::None),
    ("int3_asym", int(3, 0), &[scale(F16, 128), Field::integer(Zero, Integer::new(3, 0), 128)], 0, Factor::None),
    ("int4_asym", int(4, 0), &[scale(F16, 128), Field::integer(Zero, Integer::new(4, 0), 128)], 0, Factor::None),
    ("int8_asym", int(8, 0), &[scale(F16, 128), Field::integer(Zero, Integer::new(8, 0), 128)], 0, Factor::None),
    ("q1_0",      Codes::Integer(Integer { bits: 1, step: 2, offset: -1 }), &[scale(F16, 128)], 0, Factor::None),
    ("q2_0",      int(2, -1),   &[scale(F16, 64)], 0, Factor::None),
    ("q4_0",      int(4, -8),   &[scale(F16, 32)], 0, Factor::None),
    ("q4_1",      int(4, 0),    &[scale(F16, 32), Field::float(Min, F16, 32)], 0, Factor::None),
    ("q5_0",      int(5, -16),  &[scale(F16, 32)], 0, Factor::None),
    ("q5_1",      int(5, 0),    &[scale(F16, 32), Field::float(Min, F16, 32)], 0, Factor::None),
    ("q8_0",      int(8, -128), &[scale(F16, 32)], 0, Factor::None),
    ("q2_k",      int(2, 0),    &[int_scale(4, 0, 16), int_min(4, 16), BLOCK_SCALE, BLOCK_MIN], 0, Factor::None),
    ("q3_k",      int(3, -4),   &[int_scale(6, -32, 16), BLOCK_SCALE], 0, Factor::None),
    ("q4_k",      int(4, 0),    &[int_scale(6, 0, 32), int_min(6, 32), BLOCK_SCALE, BLOCK_MIN], 0, Factor::None),
    ("q5_k",      int(5, 0),    &[int_scale(6, 0, 32), int_min(6, 32), BLOCK_SCALE, BLOCK_MIN], 0, Factor::None),
    ("q6_k",      int(6, -32),  &[int_scale(8, -128, 16), BLOCK_SCALE], 0, Factor::None),
    ("tq1_0",     int(2, -1),   &[BLOCK_SCALE], 0, Factor::None),
    ("tq2_0",     int(2, -1),   &[BLOCK_SCALE], 0, Factor::None),
    ("iq1_s",     Codes::Codebook(Grid::Iq1S),   &[odd_scale(3, 32), BLOCK_SCALE], -3, Factor::None),
    ("iq1_m",     Codes::Codebook(Grid::Iq1M),   &[odd_scale(3, 16), BLOCK_SCALE], -3, Factor::None),
    ("iq2_xxs",   Codes::Codebook(Grid::Iq2Xxs), &[odd_scale(4, 32), BLOCK_SCALE], -3, Factor::None),
    ("iq2_xs",    Codes::Codebook(Grid::Iq2Xs),  &[odd_scale(4, 16), BLOCK_SCALE], -3, Factor::None),
    ("iq2_s",     Codes::Codebook(Grid::Iq2S),   &[odd_scale(4, 16), BLOCK_SCALE], -3, Factor::None),
    ("iq3_xxs",   Codes::Codebook(Grid::Iq3Xxs), &[odd_scale(4, 32), BLOCK_SCALE], -2, Factor::None),
    ("iq3_s",     Codes::Codebook(Grid::Iq3S),   &[odd_scale(4, 32), BLOCK_SCALE], 0, Factor::None),
    ("iq4_nl",    IQ4, &[scale(F16, 32)], 0, Factor::None),
    ("iq4_xs",    IQ4, &[int_scale(6, -32, 32), BLOCK_SCALE], 0, Factor::None),
];

impl Format {
    /// The formats that `--format` takes. Checkpoints may vary them: another group size, another scale type.
    pub fn names() -> impl Iterator<Item = &'static str> {
        ROWS.iter().map(|row| row.0)
    }

    /// Looks a format up, ignoring case.
    pub fn named(name: &str) -> Result<Self> {
        Ok(MatrixSpec::named(name)?.format)
    }
}

impl MatrixSpec {
    /// A matrix in a named format, as checkpoints usually store it.
    pub fn named(name: &str) -> Result<Self> {
        let row = ROWS.iter().find(|row| row.0.eq_ignore_ascii_case(name));
        let &(name, codes, fields, unit_log2, factor) = row.ok_or_else(|| FormatError::UnknownFormat {
            name: name.to_owned(),
            known: Format::names().collect::<Vec<_>>().join(", "),
        })?;
        let mut fields = fields.to_vec();
        if let Codes::Codebook(grid) = codes {
            fields.extend(grid.fields());
        }
        let format = Format { name: name.to_owned(), codes, fields, unit_log2 };
        Ok(Self { format, factor, bias: false, permuted: false })
    }
}
