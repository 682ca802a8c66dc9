//! MLX's quantized matrices: a string of codes in 32-bit words, a scale for each group and, for integers, an offset.

use ftgen_formats::{Arrangement, BLOCK, Codes, Field, Float, Integer, Role};

use super::{Container, FINEST_GROUP, Matrix, OFFSETS, SCALES, refuse, refuse_kind};
use crate::Result;
use crate::tensor::{Kind, Tensor};

impl<'a> Container<'a> {
    pub(super) fn mlx(&self, codes: &'a Tensor) -> Result<Matrix<'a>> {
        let (bits, (_, scales)) = (self.bits(codes, 1, self.columns)?, self.require(SCALES)?);
        self.expect(codes, &[self.rows, self.columns / 32 * bits])?;
        let group = self.columns / self.shape(scales)?.last().unwrap_or(&1);
        if !group.is_power_of_two() || !(FINEST_GROUP..=BLOCK).contains(&group) || !self.columns.is_multiple_of(group) {
            return Err(refuse(
                scales,
                format_args!("has the shape {:?}, which fits none of MLX's group sizes", scales.shape),
            ));
        }
        let grid = [self.rows, self.columns / group];
        self.expect(scales, &grid)?;
        let part = self.part(codes, bits, Arrangement::Rows);
        let (mut matrix, float) = match (&scales.kind, bits, group) {
            (Kind::U8, 4, 32) => (self.start("mxfp4", part)?, Float::E8m0),
            (Kind::U8, 4, 16) => (self.start("nvfp4", part)?, Float::E4m3),
            (Kind::U8, 8, 32) => (self.start("mxfp8", part)?, Float::E8m0),
            (&Kind::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)), ..) => {
                let (mut matrix, (_, offsets)) = (self.start_integers(part)?, self.require(OFFSETS)?);
                self.expect(offsets, &grid)?;
                if !matches!(offsets.kind, Kind::Float(own) if own == float) {
                    return Err(refuse_kind(offsets, "offsets beside scales of another type"));
                }
                let format = &mut matrix.spec.format;
                (format.name, format.codes) = (format!("int{bits}_affine"), Codes::Integer(Integer::new(bits, 0)));
                format.fields = vec![Field::float(Role::Scale, float, group), Field::float(Role::Min, float, group)];
                matrix.parts.zeros = Some(self.part(offsets, float.bits(), Arrangement::Rows));
                (matrix, float)
            }
            _ => return Err(refuse_kind(scales, &format!("MLX's scales of {bits}-bit codes in groups of {group}"))),
        };
        let mut scales = self.part(scales, float.bits(), Arrangement::Rows);
        scales.layout.float = Some(float);
        (matrix.parts.scales, matrix.storage.group) = (Some(scales), [1, group]);
        Ok(matrix)
    }
}
