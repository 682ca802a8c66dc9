//! Seeded random experts in any format, for models that have no weights, benchmarks and tests.

use fastrand::Rng;
use half::{bf16, f16};

use crate::{BLOCK, Codes, Encoding, Factor, Fields, Float, MatrixLayout, RecordLayout, Role, Source};

/// Weights with such a mean, as a share of their size, make a matrix of nearly rank one, which no trained model has.
const LOPSIDED: f32 = 0.3;

impl RecordLayout {
    /// Fills `record` with random codes under finite scales, such that an input of unit size gives outputs near it.
    pub fn synthesize(&self, seed: u64, record: &mut [u8]) {
        let mut rng = Rng::with_seed(seed);
        for (projection, matrix) in self.packing_order() {
            let source = Synthetic::new(matrix, &mut rng);
            self.pack(projection, &source, 0..matrix.drawn_tiles(), record).expect("synthetic weights are valid");
            matrix.vary_drawn_tiles(&mut rng, record);
        }
    }
}

impl MatrixLayout {
    /// The tiles whose every number is drawn and packed. That is slow, so the other tiles are variations of them.
    fn drawn_tiles(&self) -> usize {
        const DRAWN_BLOCKS: usize = 24;
        DRAWN_BLOCKS.div_ceil(self.blocks()).max(2).min(self.tiles())
    }

    /// Gives each remaining block the header of a drawn one, and new codes; floats only get new signs.
    fn vary_drawn_tiles(&self, rng: &mut Rng, record: &mut [u8]) {
        let free_bits = match self.spec.format.codes {
            Codes::Float(float) => (u64::MAX / (u64::MAX >> (64 - float.bits()))) << (float.bits() - 1),
            _ => u64::MAX,
        };
        for tile in self.drawn_tiles()..self.tiles() {
            let (drawn, rest) = record.split_at_mut(self.block_offset(tile, 0));
            let mut rest = &mut rest[..self.tile_bytes];
            for block in 0..self.blocks() {
                let model = &drawn[self.block_offset(rng.u32(..self.drawn_tiles() as u32) as usize, block)..];
                let (model_header, model_codes) = model.split_at(self.block.codes_offset);
                let (bytes, header, codes);
                (bytes, rest) = rest.split_at_mut(self.block.bytes(self.granules_in(block)));
                (header, codes) = bytes.split_at_mut(self.block.codes_offset);
                header.copy_from_slice(model_header);
                let mut bits = rng.fork();
                for (word, &model) in codes.as_chunks_mut().0.iter_mut().zip(model_codes.as_chunks().0) {
                    *word = (u64::from_le_bytes(model) ^ bits.u64(..) & free_bits).to_le_bytes();
                }
            }
            rest.fill(0);
        }
    }
}

struct Synthetic<'a> {
    layout: &'a MatrixLayout,
    seed: u64,
    order: Vec<u16>,
    /// The size of the outermost scale or, where there is none, of the codes.
    scale: f32,
    /// The size of the outermost min, which centres the weights.
    min: f32,
    /// Without a min, scales of both signs centre lopsided codes, such as -2 to 1.
    has_signed_scales: bool,
    factor: f32,
}

impl<'a> Synthetic<'a> {
    fn new(layout: &'a MatrixLayout, rng: &mut Rng) -> Self {
        let mut order: Vec<_> =
            (0..layout.columns).filter(|_| layout.spec.permuted).map(|index| index as u16).collect();
        rng.shuffle(&mut order);
        let mut source =
            Self { layout, seed: rng.u64(..), order, scale: 1.0, min: 0.0, has_signed_scales: false, factor: 1.0 };
        let (mean, size) = source.moments();
        source.min = 1.0;
        let shift = mean - source.moments().0;
        source.min = if shift == 0.0 { 0.0 } else { mean / shift };
        source.has_signed_scales = shift == 0.0 && mean.abs() > LOPSIDED * size;
        let gain = 1.0 / (source.moments().1 * (layout.columns as f32).sqrt());
        if layout.spec.factor == Factor::None {
            (source.scale, source.min) = (gain, gain * source.min);
        } else {
            source.factor = gain * (0.5 + rng.f32());
        }
        source
    }

    /// The mean and the root mean square of a sample of weights.
    fn moments(&self) -> (f32, f32) {
        const ROWS: usize = 32;
        let (mut fields, mut weights) = (Fields::default(), vec![0.0; ROWS * BLOCK]);
        for (row, weights) in weights.chunks_mut(BLOCK).enumerate() {
            self.read(row, 0, &mut fields);
            self.layout.spec.format.decode(&fields, |scale| scale, weights);
        }
        let mean = |power| weights.iter().map(|weight| weight.powi(power)).sum::<f32>() / weights.len() as f32;
        (mean(1), mean(2).sqrt())
    }

    fn rng(&self, row: usize, block: usize) -> Rng {
        Rng::with_seed(Rng::with_seed(self.seed ^ (row << 32 | block) as u64).u64(..))
    }
}

impl Source for Synthetic<'_> {
    fn read(&self, row: usize, block: usize, fields: &mut Fields) {
        let format = &self.layout.spec.format;
        let mut rng = self.rng(row, block);
        let has = |role| format.field(role).is_some();
        match format.codes {
            Codes::Float(float) => {
                let size = if has(Role::Scale) { 1.0 } else { self.scale };
                fill_floats(float, size, &mut rng, &mut fields.codes[..BLOCK * float.bits() / 8]);
            }
            _ => rng.fill(&mut fields.codes[..BLOCK]),
        }
        for field in &format.fields {
            let size = match field.role {
                Role::Scale if has(Role::BlockScale) => 1.0,
                Role::Min | Role::BlockMin => self.min,
                _ => self.scale,
            };
            let mut shared = self.rng(row / crate::TILE_ROWS, block + crate::limits::WIDTH);
            let rng = if field.shared { &mut shared } else { &mut rng };
            fields[field.role][..field.count()].fill_with(|| match field.encoding {
                Encoding::Integer(integer) => rng.u32(..) & integer.mask(),
                Encoding::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)) if self.has_signed_scales => {
                    encode(float, size * (0.5 + rng.f32()) * if rng.bool() { 1.0 } else { -1.0 })
                }
                Encoding::Float(float) => encode(float, size * (0.5 + rng.f32())),
            });
        }
    }

    fn factor(&self, row: usize) -> f32 {
        let factor = self.factor * (0.75 + 0.5 * self.rng(row, u32::MAX as usize).f32());
        if self.layout.spec.factor == Factor::Divisor { factor.recip() } else { factor }
    }

    fn bias(&self, row: usize) -> f32 {
        self.rng(row, u32::MAX as usize - 1).f32() - 0.5
    }

    fn column_order(&self) -> &[u16] {
        &self.order
    }
}

fn fill_floats(float: Float, size: f32, rng: &mut Rng, codes: &mut [u8]) {
    match float {
        Float::E4m3 | Float::E5m2 => {
            rng.fill(codes);
            // Folds away the NaN of E4M3, and the exponents of E5M2 that would drown all others.
            let top = if float == Float::E4m3 { 0x7e } else { 0x4f };
            codes.iter_mut().filter(|code| **code & 0x7f > top).for_each(|code| *code -= 0x30);
        }
        _ => {
            for code in codes.chunks_mut(float.bits() / 8) {
                let bits = encode(float, size * (2.0 * rng.f32() - 1.0));
                code.copy_from_slice(&bits.to_le_bytes()[..code.len()]);
            }
        }
    }
}

/// A code near the value; for the 8-bit kinds, near a positive one.
fn encode(float: Float, value: f32) -> u32 {
    match float {
        Float::F32 => value.to_bits(),
        Float::F16 => f16::from_f32(value).to_bits().into(),
        Float::Bf16 => bf16::from_f32(value).to_bits().into(),
        Float::E4m3 => (u32::from(f16::from_f32(value / 256.0).to_bits()) >> 7).min(0x7e),
        Float::E5m2 => u32::from(f16::from_f32(value).to_bits()) >> 8,
        Float::E8m0 => value.to_bits() >> 23,
    }
}
