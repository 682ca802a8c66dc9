//! From the tensors of one matrix to its format and the way to read it. Every shape is checked here.

mod integers;
mod mlx;
mod parts;

use ftgen_formats::{
    Arrangement, ArrayLayout, Arrays, BLOCK, Encoding, Factor, Field, Float, GRANULE, GgmlType, MatrixSpec, Role, Rows,
    Storage, TILE_ROWS,
};

use self::parts::scale_float;
use crate::error::{error, require};
use crate::quantization::Quantization;
use crate::tensor::{Kind, Tensor};
use crate::{CheckpointError, Result};

const CODES: &[&str] = &["weight", "weight_packed", "blocks", "qweight"];
const SCALES: &[&str] = &["weight_scale", "weight_scale_inv", "scale", "scales", "scale_inv"];
const ZEROS: &[&str] = &["weight_zero_point", "qzeros"];
const GROUPS: &[&str] = &["weight_g_idx", "g_idx"];
const GLOBAL_SCALE: &[&str] = &["weight_scale_2", "weight_global_scale"];
/// MLX adds one to each group.
const OFFSETS: &[&str] = &["biases"];
const BIAS: &[&str] = &["bias"];
/// These matter only to an engine that quantizes activations as the checkpoint prescribes, or repeat the geometry.
const IGNORED: &[&str] =
    &["input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale", "weight_shape"];

/// The finest group that kernels take.
const FINEST_GROUP: usize = 16;

/// One expert's share of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub tensor: &'a Tensor,
    /// From the tensor's start.
    pub offset: usize,
    pub bytes: usize,
    pub layout: ArrayLayout,
    /// Added to each 32-bit word as it is read.
    pub word_addend: u32,
}

pub(crate) struct Matrix<'a> {
    pub spec: MatrixSpec,
    pub storage: Storage,
    pub codes: Part<'a>,
    pub parts: Arrays<Part<'a>>,
}

/// A stored matrix, which is one projection or gate and up merged.
pub(crate) struct Container<'a> {
    /// Its tensors, by suffix.
    pub tensors: &'a [(String, Tensor)],
    pub rows: usize,
    pub columns: usize,
    /// This expert's number and the count, if the tensors stack all experts.
    pub stack: Option<(usize, usize)>,
    /// Which half of a merged matrix is wanted.
    pub half: Option<usize>,
    pub interleaved: bool,
    /// Arrays are stored as `[inputs, outputs]`.
    pub transposed: bool,
    pub quantization: &'a Quantization,
}

/// The scales' rows and columns.
type Grid = [usize; 2];

pub(crate) fn is_ignored(suffix: &str) -> bool {
    IGNORED.contains(&suffix)
}

fn refuse(tensor: &Tensor, reason: impl std::fmt::Display) -> CheckpointError {
    error!(Unsupported, "the tensor {:?} {reason}", tensor.name)
}

fn refuse_kind(tensor: &Tensor, role: &str) -> CheckpointError {
    refuse(tensor, format_args!("has {}, which ftgen does not read as {role}", tensor.kind))
}

impl<'a> Container<'a> {
    pub fn resolve(&self) -> Result<Matrix<'a>> {
        self.refuse_strangers()?;
        let (suffix, codes) = self.require(CODES)?;
        let mut matrix = match (&codes.kind, suffix) {
            (Kind::Ggml(kind), _) => self.ggml(codes, kind)?,
            (&Kind::Float(float), _) => self.floats(codes, float)?,
            (Kind::I32, "weight") if self.find(&["scales"]).is_some() => self.mlx(codes)?,
            (Kind::I32, "qweight") => self.gptq_or_awq(codes)?,
            (Kind::I32, "weight_packed") => self.packed_integers(codes)?,
            (Kind::I8, _) if self.has_shape(codes, [self.rows, self.columns]) => self.bytes(codes)?,
            (Kind::U8 | Kind::I8 | Kind::F4, _) => self.fp4(codes, suffix == "blocks")?,
            _ => return Err(refuse_kind(codes, "weights")),
        };
        self.add_bias(&mut matrix)?;
        let used =
            |tensor: &Tensor| matrix.parts.iter().chain([&matrix.codes]).any(|part| std::ptr::eq(part.tensor, tensor));
        match self.tensors.iter().find(|(suffix, tensor)| !used(tensor) && !is_ignored(suffix)) {
            Some((_, tensor)) => {
                Err(refuse(tensor, format_args!("has no part in {} weights", matrix.spec.format.name)))
            }
            None => Ok(matrix),
        }
    }

    pub fn add_bias(&self, matrix: &mut Matrix<'a>) -> Result<()> {
        let Some((_, bias)) = self.find(BIAS) else { return Ok(()) };
        require!(!matrix.spec.bias, Malformed, "{}", refuse(bias, "is a second bias of its matrix"));
        self.expect(bias, &[self.rows])?;
        (matrix.spec.bias, matrix.parts.bias) = (true, Some(self.column(bias)?));
        matrix.storage.bias_rows = self.own_rows();
        Ok(())
    }

    fn refuse_strangers(&self) -> Result<()> {
        let known = [CODES, SCALES, ZEROS, OFFSETS, GROUPS, GLOBAL_SCALE, BIAS, IGNORED];
        match self.tensors.iter().find(|(suffix, _)| !known.iter().any(|list| list.contains(&suffix.as_str()))) {
            Some((_, tensor)) => Err(refuse(tensor, "is of a quantization scheme that ftgen does not read")),
            None => Ok(()),
        }
    }

    fn ggml(&self, codes: &'a Tensor, kind: &'static GgmlType) -> Result<Matrix<'a>> {
        self.expect(codes, &[self.rows, self.columns])?;
        let mut matrix = self.start(kind.format, self.part(codes, 8, Arrangement::Rows))?;
        matrix.storage.blocks = Some(kind);
        if let Some((_, scale)) = self.find(SCALES) {
            self.add_global_scale(&mut matrix, scale, Factor::PerMatrix)?;
        }
        Ok(matrix)
    }

    fn floats(&self, codes: &'a Tensor, float: Float) -> Result<Matrix<'a>> {
        let name = match float {
            Float::F32 => "f32",
            Float::F16 => "f16",
            Float::Bf16 => "bf16",
            Float::E4m3 => "fp8_e4m3",
            Float::E5m2 => "fp8_e5m2",
            Float::E8m0 => return Err(refuse_kind(codes, "weights")),
        };
        let mut matrix = self.start(name, self.oriented(codes, [self.rows, self.columns], float.bits())?)?;
        let needs_scales = float.bits() == 8 && !self.quantization.bare_fp8;
        let scales = if needs_scales { Some(self.require(SCALES)?) } else { self.find(SCALES) };
        match scales {
            None => {}
            Some((_, scales)) if float.bits() == 8 => _ = self.add_scales(&mut matrix, scales, self.transposed)?,
            Some(("scale", scale)) => self.add_global_scale(&mut matrix, scale, Factor::PerMatrix)?,
            Some((_, scales)) => return Err(refuse(scales, "stands beside weights that were never quantized")),
        }
        if let Some(field) = matrix.spec.format.field(Role::Scale).filter(|_| float == Float::E4m3) {
            let is_mx = field.encoding == Encoding::Float(Float::E8m0) && matrix.storage.group[0] == 1;
            matrix.spec.format.name = if is_mx { "mxfp8" } else { "fp8_block" }.into();
        }
        self.add_float_zeros(&mut matrix)?;
        Ok(matrix)
    }

    fn fp4(&self, codes: &'a Tensor, in_blocks: bool) -> Result<Matrix<'a>> {
        let part = if matches!(codes.kind, Kind::F4) {
            self.expect(codes, &[self.rows, self.columns])?;
            self.part(codes, 4, Arrangement::Rows)
        } else if in_blocks {
            self.expect(codes, &[self.rows, self.columns / GRANULE, GRANULE / 2])?;
            self.part(codes, 4, Arrangement::Rows)
        } else {
            self.oriented(codes, [self.rows, self.columns / 2], 4)?
        };
        let (_, scales) = self.require(SCALES)?;
        let name = match scales.kind {
            Kind::Float(Float::E4m3) => "nvfp4",
            Kind::U8 | Kind::Float(Float::E8m0) => "mxfp4",
            _ => return Err(refuse_kind(scales, "the scales of FP4 weights")),
        };
        let mut matrix = self.start(name, part)?;
        let period = matrix.spec.format.fields[0].period;
        let transposed = part.layout.arrangement != Arrangement::Rows;
        matrix.parts.scales =
            Some(Self { transposed, ..*self }.oriented(scales, [self.rows, self.columns / period], 8)?);
        matrix.storage.group = [1, period];
        if name == "nvfp4" {
            let (suffix, scale) = self.require(GLOBAL_SCALE)?;
            let factor = if suffix == "weight_global_scale" { Factor::Divisor } else { Factor::PerMatrix };
            self.add_global_scale(&mut matrix, scale, factor)?;
        }
        self.add_float_zeros(&mut matrix)?;
        Ok(matrix)
    }

    fn own_rows(&self) -> Rows {
        self.half.map_or(Rows::ALL, |half| Rows::of_half(half, self.rows, self.interleaved))
    }

    fn start(&self, format: &str, codes: Part<'a>) -> Result<Matrix<'a>> {
        let spec = MatrixSpec { factor: Factor::None, ..MatrixSpec::named(format)? };
        let storage = Storage {
            blocks: None,
            signed: false,
            group: [1, self.columns],
            zero_shift: 0,
            symmetric_zero: 0,
            ambiguous_zero: None,
            rows: self.own_rows(),
            bias_rows: Rows::ALL,
        };
        Ok(Matrix { spec, storage, codes, parts: Arrays::NONE })
    }

    /// Scales per tensor and per row become the factor; those per group or block, a field.
    fn add_scales(&self, matrix: &mut Matrix<'a>, scales: &'a Tensor, transposed: bool) -> Result<Grid> {
        let float = scale_float(scales).filter(|&float| float.bits() > 8 || float == Float::E8m0);
        let float = float.ok_or_else(|| refuse_kind(scales, "scales"))?;
        if self.scalar_index(scales).is_some() {
            matrix.storage.group[0] = self.rows;
            return self.add_global_scale(matrix, scales, Factor::PerMatrix).map(|()| [1, 1]);
        }
        let (grid @ [rows, groups], stored) = match *self.shape(scales)? {
            [rows] if rows == self.rows => ([rows, 1], Arrangement::Rows),
            [groups, rows] if transposed => ([rows, groups], Arrangement::RowWords(float.bits() / 8)),
            // ModelOpt keeps the axes that it reduced.
            [rows, groups] | [rows, 1, groups, 1] => ([rows, groups], Arrangement::Rows),
            _ => return Err(self.wrong_shape(scales, &[self.rows, 1])),
        };
        if grid == [self.rows, 1] {
            (matrix.spec.factor, matrix.parts.factor) = (Factor::PerRow, Some(self.column(scales)?));
            return Ok(grid);
        }
        let size = |axis, length, count| self.quantization.group_size(axis, length, count);
        let Some((group_rows, group_columns)) = size(0, self.rows, rows).zip(size(1, self.columns, groups)) else {
            let (shape, size) = (&scales.shape, [self.rows, self.columns]);
            return Err(refuse(
                scales,
                format_args!("has the shape {shape:?}, which fits no one group size of {size:?}"),
            ));
        };
        let period = if groups == 1 { BLOCK } else { (1 << group_columns.trailing_zeros()).min(BLOCK) };
        if period < FINEST_GROUP {
            return Err(refuse(scales, format_args!("has groups of {group_columns}, no multiple of {FINEST_GROUP}")));
        }
        // A tile's rows can share one copy only if they all lie in one group.
        let tiles_agree = group_rows.is_multiple_of(TILE_ROWS * matrix.storage.rows.step);
        let shared = tiles_agree && period >= GRANULE && matrix.spec.format.is_float();
        let field = Field { shared, ..Field::float(Role::Scale, if shared { Float::F32 } else { float }, period) };
        matrix.spec.format.fields = vec![field];
        matrix.storage.group = [group_rows, group_columns];
        matrix.parts.scales = Some(self.part(scales, float.bits(), stored));
        Ok(grid)
    }

    fn add_global_scale(&self, matrix: &mut Matrix<'a>, scale: &'a Tensor, factor: Factor) -> Result<()> {
        let index = self.scalar_index(scale).ok_or_else(|| self.wrong_shape(scale, &[]))?;
        let mut part = self.column(scale)?;
        (part.layout.lines, part.bytes) = (1, part.layout.bits / 8);
        part.offset = index * part.bytes;
        (matrix.spec.factor, matrix.parts.factor) = (factor, Some(part));
        Ok(())
    }

    /// Some exporters store zero points beside float weights. They must all be zero.
    fn add_float_zeros(&self, matrix: &mut Matrix<'a>) -> Result<()> {
        let Some((_, zeros)) = self.find(ZEROS) else { return Ok(()) };
        require!(zeros.kind.bytes(&zeros.shape).is_some(), Unsupported, "{}", refuse_kind(zeros, "zero points"));
        let layout = ArrayLayout { lines: 1, bits: 8, float: None, arrangement: Arrangement::Rows };
        matrix.parts.zeros = Some(Part { tensor: zeros, offset: 0, bytes: zeros.bytes, layout, word_addend: 0 });
        Ok(())
    }
}
