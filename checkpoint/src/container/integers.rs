//! Integer codes: compressed-tensors, GPTQ and AWQ.

use ftgen_formats::{Arrangement, ArrayLayout, BLOCK, Codes, Field, Integer, Role};

use super::{Container, GROUPS, Matrix, Part, SCALES, ZEROS, refuse, refuse_kind};
use crate::Result;
use crate::quantization::{LessOne, Packing};
use crate::tensor::{Kind, Tensor};

impl<'a> Container<'a> {
    /// Plain int8.
    pub(super) fn bytes(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let mut matrix = self.start_integers(self.oriented(codes, [self.rows, self.columns], 8)?)?;
        matrix.storage.signed = true;
        self.add_compressed_tensors_groups(matrix)
    }

    pub(super) fn packed_integers(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let bits = self.bits(codes, 1, self.columns)?;
        self.expect(codes, &[self.rows, self.columns / 32 * bits])?;
        // Old writers pad each word. Four codes of 7 bits then have the shape of four bytes.
        let stated = &self.quantization.weight_bits;
        if let Some(other) =
            stated.iter().find(|&&own| own != bits && ((own, bits) == (7, 8) || !stated.contains(&bits)))
        {
            return Err(refuse(
                codes,
                format_args!(
                    "has room for codes of {bits} bits, but the configuration states {other} bits; ftgen does not read padded words"
                ),
            ));
        }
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

    pub(super) fn gptq_or_awq(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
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
        let part = self.part(zeros, bits, arrangements[1]);
        match packing {
            _ if self.quantization.symmetric => {
                (matrix.parts.zeros, matrix.storage.symmetric_zero) = (Some(part), 1 << (bits - 1))
            }
            Packing::Awq | Packing::GptqV2 => add_zeros(&mut matrix, part, 0),
            Packing::GptqV1(LessOne::InEachField) => add_zeros(&mut matrix, part, 1),
            Packing::GptqV1(LessOne::InEachWord) if 32 % bits == 0 => {
                add_zeros(&mut matrix, Part { word_addend: u32::MAX / ((1 << bits) - 1), ..part }, 0);
            }
            // The writers agree until a field wraps round.
            Packing::GptqV1(_) => {
                add_zeros(&mut matrix, part, 1);
                matrix.storage.ambiguous_zero = Some((1 << bits) - 1);
            }
        }
        self.add_groups(&mut matrix, self.quantization.act_order)?;
        Ok(matrix)
    }

    /// Symmetric, and without scales so far.
    pub(super) fn start_integers(&self, codes: Part<'a>) -> Result<Matrix<'a>> {
        let (mut matrix, bits) = (self.start("int4_sym", codes)?, codes.layout.bits);
        matrix.spec.format.name = format!("int{bits}_sym");
        matrix.spec.format.codes = Codes::Integer(Integer::new(bits, -(1 << (bits - 1))));
        matrix.spec.format.fields.clear();
        Ok(matrix)
    }

    /// The width of the numbers that an axis of 32-bit words packs.
    pub(super) fn bits(&self, codes: &'a Tensor, axis: usize, numbers: usize) -> Result<usize> {
        let bits = self.shape(codes)?.get(axis).map_or(0, |words| words / (numbers / 32));
        let unfit =
            || refuse(codes, format_args!("has the shape {:?}, not {numbers} inputs of 1 to 8 bits", codes.shape));
        (1..=8).contains(&bits).then_some(bits).ok_or_else(unfit)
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
