//! From the tensors of one matrix to its format and the way to read it. Every shape is checked here.

mod parts;

use ftgen_formats::{
    Arrangement, ArrayLayout, Arrays, BLOCK, Codes, Encoding, Factor, Field, Float, GRANULE, GgmlType, Integer,
    MatrixSpec, Role, Storage, TILE_ROWS,
};

use self::parts::scale_float;
use crate::error::{error, require};
use crate::quantization::{Packing, Quantization};
use crate::tensor::{Kind, Tensor};
use crate::{CheckpointError, Result};

const CODES: &[&str] = &["weight", "weight_packed", "blocks", "qweight"];
const SCALES: &[&str] = &["weight_scale", "weight_scale_inv", "scale", "scales", "scale_inv"];
const ZEROS: &[&str] = &["weight_zero_point", "qzeros"];
const GROUPS: &[&str] = &["weight_g_idx", "g_idx"];
const GLOBAL_SCALE: &[&str] = &["weight_scale_2", "weight_global_scale"];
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
            (Kind::I32, "qweight") => self.gptq_or_awq(codes)?,
            (Kind::I32, "weight_packed") => self.packed_integers(codes)?,
            (Kind::I8, _) if self.has_shape(codes, [self.rows, self.columns]) => self.bytes(codes)?,
            (Kind::U8 | Kind::I8 | Kind::F4, _) => self.fp4(codes, suffix == "blocks")?,
            _ => return Err(refuse_kind(codes, "weights")),
        };
        if let Some((_, bias)) = self.find(BIAS) {
            self.expect(bias, &[self.rows])?;
            (matrix.spec.bias, matrix.parts.bias) = (true, Some(self.column(bias)?));
        }
        let used =
            |tensor: &Tensor| matrix.parts.iter().chain([&matrix.codes]).any(|part| std::ptr::eq(part.tensor, tensor));
        match self.tensors.iter().find(|(suffix, tensor)| !used(tensor) && !IGNORED.contains(&suffix.as_str())) {
            Some((_, tensor)) => {
                Err(refuse(tensor, format_args!("has no part in {} weights", matrix.spec.format.name)))
            }
            None => Ok(matrix),
        }
    }

    fn refuse_strangers(&self) -> Result<()> {
        let known = [CODES, SCALES, ZEROS, GROUPS, GLOBAL_SCALE, BIAS, IGNORED];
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

    /// Plain int8.
    fn bytes(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let mut matrix = self.start_integers(self.oriented(codes, [self.rows, self.columns], 8)?)?;
        matrix.storage.signed = true;
        self.add_compressed_tensors_groups(matrix)
    }

    fn packed_integers(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let bits = self.bits(codes, 1, self.columns)?;
        self.expect(codes, &[self.rows, self.columns / 32 * bits])?;
        self.add_compressed_tensors_groups(self.start_integers(self.part(codes, bits, Arrangement::Rows))?)
    }

    fn add_compressed_tensors_groups(&self, mut matrix: Matrix<'a>) -> Result<Matrix<'a>> {
        let ArrayLayout { bits, arrangement, .. } = matrix.codes.layout;
        let [rows, groups] = self.add_scales(&mut matrix, self.require(SCALES)?.1, arrangement != Arrangement::Rows)?;
        if let Some((_, zeros)) = self.find(ZEROS) {
            let part = match zeros.kind {
                Kind::I32 if rows == self.rows => {
                    self.expect(zeros, &[rows / 32 * bits, groups])?;
                    self.part(zeros, bits, Arrangement::ColumnWords)
                }
                Kind::I8 => {
                    matrix.storage.zero_shift = 1 << (bits - 1);
                    self.like_scales(zeros, &matrix, 8)?
                }
                _ => return Err(refuse_kind(zeros, "zero points")),
            };
            add_zeros(&mut matrix, part, 0);
        }
        self.add_groups(&mut matrix, true)?;
        Ok(matrix)
    }

    fn gptq_or_awq(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let undeclared = || refuse(codes, "needs a quantization_config that says whether it is GPTQ or AWQ");
        let packing = self.quantization.packing.ok_or_else(undeclared)?;
        let (bits, shape, arrangements) = if packing == Packing::Awq {
            (4, [self.columns, self.rows / 8], [Arrangement::AwqColumns; 2])
        } else {
            let bits = self.bits(codes, 0, self.columns)?;
            (bits, [self.columns / 32 * bits, self.rows], [Arrangement::RowWords(4), Arrangement::Columns])
        };
        self.expect(codes, &shape)?;
        let mut matrix = self.start_integers(self.part(codes, bits, arrangements[0]))?;
        let ((_, scales), (_, zeros)) = (self.require(SCALES)?, self.require(ZEROS)?);
        let [rows, groups] = self.add_scales(&mut matrix, scales, true)?;
        if rows != self.rows {
            return Err(self.wrong_shape(scales, &[groups, self.rows]));
        }
        if !matches!(zeros.kind, Kind::I32) {
            return Err(refuse_kind(zeros, "zero points"));
        }
        self.expect(zeros, &[groups, rows / 32 * bits])?;
        let (part, less) = (self.part(zeros, bits, arrangements[1]), i32::from(packing == Packing::GptqV1));
        if self.quantization.symmetric {
            (matrix.parts.zeros, matrix.storage.symmetric_zero) = (Some(part), (1 << (bits - 1)) - less as u32);
        } else {
            add_zeros(&mut matrix, part, less);
        }
        self.add_groups(&mut matrix, self.quantization.act_order)?;
        Ok(matrix)
    }

    fn start(&self, format: &str, codes: Part<'a>) -> Result<Matrix<'a>> {
        let spec = MatrixSpec { factor: Factor::None, ..MatrixSpec::named(format)? };
        let (first_row, row_step) = match self.half {
            None => (0, 1),
            Some(half) if self.interleaved => (half, 2),
            Some(half) => (half * self.rows / 2, 1),
        };
        let group = [1, self.columns];
        let storage =
            Storage { blocks: None, signed: false, group, zero_shift: 0, symmetric_zero: 0, first_row, row_step };
        Ok(Matrix { spec, storage, codes, parts: Arrays::NONE })
    }

    /// Symmetric, and without scales so far.
    fn start_integers(&self, codes: Part<'a>) -> Result<Matrix<'a>> {
        let (mut matrix, bits) = (self.start("int4_sym", codes)?, codes.layout.bits);
        matrix.spec.format.name = format!("int{bits}_sym");
        matrix.spec.format.codes = Codes::Integer(Integer::new(bits, -(1 << (bits - 1))));
        matrix.spec.format.fields.clear();
        Ok(matrix)
    }

    /// The width of the numbers that an axis of 32-bit words packs.
    fn bits(&self, codes: &'a Tensor, axis: usize, numbers: usize) -> Result<usize> {
        let bits = self.shape(codes)?.get(axis).map_or(0, |words| words / (numbers / 32));
        let unfit =
            || refuse(codes, format_args!("has the shape {:?}, not {numbers} inputs of 1 to 8 bits", codes.shape));
        (1..=8).contains(&bits).then_some(bits).ok_or_else(unfit)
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
        let tiles_agree = group_rows.is_multiple_of(TILE_ROWS * matrix.storage.row_step);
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
        matrix.parts.zeros = Some(Part { tensor: zeros, offset: 0, bytes: zeros.bytes, layout });
        Ok(())
    }

    fn add_groups(&self, matrix: &mut Matrix<'a>, act_order: bool) -> Result<()> {
        let Some((_, groups)) = self.find(GROUPS) else { return Ok(()) };
        if !matches!(groups.kind, Kind::I32) {
            return Err(refuse_kind(groups, "group numbers"));
        }
        self.expect(groups, &[self.columns])?;
        let mut part = self.part(groups, 32, Arrangement::Rows);
        part.layout.lines = 1;
        matrix.parts.groups = Some(part);
        matrix.spec.permuted = act_order && matrix.storage.group[1] < self.columns;
        Ok(())
    }
}

/// Makes a symmetric integer format asymmetric. Each zero point is stored this much too small.
fn add_zeros<'a>(matrix: &mut Matrix<'a>, zeros: Part<'a>, less: i32) {
    let (format, bits) = (&mut matrix.spec.format, matrix.codes.layout.bits);
    let period = format.field(Role::Scale).map_or(BLOCK, |scale| scale.period);
    format.name = format!("int{bits}_asym");
    format.codes = Codes::Integer(Integer::new(bits, 0));
    format.fields.push(Field::integer(Role::Zero, Integer::new(bits, less), period));
    matrix.parts.zeros = Some(zeros);
}
