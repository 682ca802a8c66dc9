//! The reader of a matrix as checkpoints store it: ggml blocks, or codes beside arrays of scales and zero points.

use crate::array::expand;
use crate::{
    Array, BLOCK, Codes, Encoding, Factor, Field, Fields, Float, FormatError, GgmlType, MatrixLayout, Result, Role,
    Source,
};

/// How a matrix's arrays are to be read.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    /// The codes' array holds blocks of this type.
    pub blocks: Option<&'static GgmlType>,
    /// The codes are two's complement bytes.
    pub signed: bool,
    /// Rows and columns that share a scale and a zero point.
    pub group: [usize; 2],
    /// Added to each stored zero point, to give the descriptor's field.
    pub zero_shift: u32,
    /// What a symmetric format's zero points are. They may be stored as one less, whatever the file's label says.
    pub symmetric_zero: u32,
    /// A stored zero point that writers disagree about.
    pub ambiguous_zero: Option<u32>,
    pub rows: Rows,
    pub bias_rows: Rows,
}

/// A matrix is rows `first + i * step` of its arrays, which gate and up may share.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub first: usize,
    pub step: usize,
}

impl Rows {
    pub const ALL: Self = Self { first: 0, step: 1 };

    /// The gate (half 0) or the up matrix (half 1) of a merged one with so many rows.
    pub const fn of_half(half: usize, rows: usize, interleaved: bool) -> Self {
        if interleaved { Self { first: half, step: 2 } } else { Self { first: half * rows / 2, step: 1 } }
    }

    pub const fn stored(self, row: usize) -> usize {
        self.first + row * self.step
    }
}

/// The arrays that go with a matrix's codes, or where to find them.
#[derive(Clone, Copy, Debug)]
pub struct Arrays<A> {
    pub scales: Option<A>,
    /// Or, for a format with mins, the offsets that are added in their place.
    pub zeros: Option<A>,
    /// One row that holds each column's group.
    pub groups: Option<A>,
    /// One column; a single value unless the factor is per row.
    pub factor: Option<A>,
    /// One column.
    pub bias: Option<A>,
}

impl<A> Arrays<A> {
    pub const NONE: Self = Self { scales: None, zeros: None, groups: None, factor: None, bias: None };

    fn all(&self) -> [Option<&A>; 5] {
        [&self.scales, &self.zeros, &self.groups, &self.factor, &self.bias].map(Option::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &A> {
        self.all().into_iter().flatten()
    }

    pub fn try_map<B, E>(&self, convert: impl Fn(&A) -> Result<B, E>) -> Result<Arrays<B>, E> {
        let [scales, zeros, groups, factor, bias] = self.all().map(|array| array.map(&convert).transpose());
        Ok(Arrays { scales: scales?, zeros: zeros?, groups: groups?, factor: factor?, bias: bias? })
    }
}

pub struct StoredMatrix<'a> {
    layout: &'a MatrixLayout,
    storage: Storage,
    codes: &'a Array<'a>,
    arrays: &'a Arrays<Array<'a>>,
    order: Vec<u16>,
    /// The codes in that order.
    reordered: Option<Array<'a>>,
    /// For each run of columns that shares a packed scale, its stored group. Repeats where a group is no power of two.
    group_of_run: Vec<usize>,
}

impl<'a> StoredMatrix<'a> {
    /// The arrays must have the shapes that the layout and the storage imply; their contents are checked here.
    pub fn new(
        layout: &'a MatrixLayout,
        storage: Storage,
        codes: &'a Array<'a>,
        arrays: &'a Arrays<Array<'a>>,
    ) -> Result<Self> {
        let format = &layout.spec.format;
        if let Some(zeros) = arrays.zeros.as_ref().filter(|_| format.field(Role::Min).is_none()) {
            check_zeros(zeros, format.field(Role::Zero).is_none(), &storage)?;
        }
        let order =
            arrays.groups.as_ref().map_or(Ok(Vec::new()), |groups| order_by_group(layout, groups, storage.group[1]))?;
        let reordered = layout.spec.permuted.then(|| codes.reordered(&order));
        let period = format.fields.first().map_or(BLOCK, |field| field.period);
        let group_of_run = (0..layout.columns).step_by(period).map(|column| column / storage.group[1]).collect();
        Ok(Self { layout, storage, codes, arrays, order, reordered, group_of_run })
    }

    fn read_codes(&self, row: usize, first: usize, columns: usize, fields: &mut Fields) {
        let array = self.reordered.as_ref().unwrap_or(self.codes);
        let string = &array.row(row)[first * array.bits / 8..][..columns * array.bits / 8];
        if array.bits >= 8 {
            fields.codes[..string.len()].copy_from_slice(string);
        } else {
            expand(string, array.bits, &mut fields.codes[..columns]);
        }
        if self.storage.signed {
            fields.codes[..BLOCK].iter_mut().for_each(|code| *code ^= 0x80);
        }
    }

    fn read_field(&self, field: &Field, row: usize, block: usize, fields: &mut Fields) {
        let (array, shift) = match field.role {
            Role::Zero => (self.arrays.zeros.as_ref(), self.storage.zero_shift),
            // Adding the sign bit negates the offset.
            Role::Min => (self.arrays.zeros.as_ref(), 1 << (field.encoding.bits() - 1)),
            _ => (self.arrays.scales.as_ref(), 0),
        };
        let Some(array) = array else { return };
        let (row, count) = (row / self.storage.group[0], field.count());
        let (groups, values) = (&self.group_of_run[block * count..], &mut fields[field.role][..count]);
        if matches!(field.encoding, Encoding::Float(float) if Some(float) != array.float) {
            values.iter_mut().zip(groups).for_each(|(value, &group)| *value = array.value(row, group).to_bits());
        } else {
            array.gather(row, groups, values);
        }
        if shift != 0 {
            values.iter_mut().for_each(|value| *value = value.wrapping_add(shift));
        }
        if field.encoding == Encoding::Float(Float::E4m3) && matches!(self.layout.spec.format.codes, Codes::Table(_)) {
            move_signs_to_codes(field, fields);
        }
    }
}

fn check_zeros(zeros: &Array, is_symmetric: bool, storage: &Storage) -> Result<()> {
    let middle = storage.symmetric_zero;
    if is_symmetric && let Some(zero) = zeros.numbers().find(|&zero| zero != middle && zero + 1 != middle) {
        let message = format!("it is declared symmetric, but a zero point is stored as {zero}, not {middle}");
        return Err(FormatError::BadWeights(message));
    }
    match storage.ambiguous_zero.filter(|&ambiguous| zeros.numbers().any(|zero| zero == ambiguous)) {
        None => Ok(()),
        Some(zero) => Err(FormatError::BadWeights(format!(
            "a zero point is stored as {zero}, which is {} if auto-round wrote it and 0 if gptqmodel did; set the option \
             `writer` to one of them",
            zero + 1
        ))),
    }
}

/// Kernels take E4M3 scales to be positive. FP4 codes have a sign of their own, in bit 3.
fn move_signs_to_codes(field: &Field, fields: &mut Fields) {
    if fields[Role::Scale][..field.count()].iter().fold(0, |all, scale| all | scale) & 0x80 == 0 {
        return;
    }
    for run in 0..field.count() {
        if fields[Role::Scale][run] & 0x80 != 0 {
            fields[Role::Scale][run] &= 0x7f;
            fields.codes[run * field.period..][..field.period].iter_mut().for_each(|code| *code ^= 8);
        }
    }
}

/// The order of columns that makes each group contiguous.
fn order_by_group(layout: &MatrixLayout, groups: &Array, group_size: usize) -> Result<Vec<u16>> {
    let mut order: Vec<_> = (0..layout.columns).map(|column| column as u16).collect();
    let group_of = |&column: &u16| groups.get(0, column.into()) as usize;
    if layout.spec.permuted {
        order.sort_by_key(group_of);
    }
    if order.iter().enumerate().all(|(place, column)| group_of(column) == place / group_size) {
        return Ok(order);
    }
    Err(FormatError::BadWeights(if layout.spec.permuted {
        format!("its g_idx does not put {group_size} columns in each group")
    } else {
        "its g_idx is out of order, but the configuration does not set desc_act".into()
    }))
}

impl Source for StoredMatrix<'_> {
    fn read(&self, row: usize, block: usize, fields: &mut Fields) {
        let (row, first) = (self.storage.rows.stored(row), block * BLOCK);
        let columns = (self.layout.columns - first).min(BLOCK);
        if let Some(kind) = self.storage.blocks {
            let bytes = |columns: usize| (columns >> kind.columns.ilog2()) * kind.bytes;
            return kind.read(&self.codes.row(row)[bytes(first)..][..bytes(columns)], fields);
        }
        self.read_codes(row, first, columns, fields);
        self.layout.spec.format.fields.iter().for_each(|field| self.read_field(field, row, block, fields));
    }

    fn factor(&self, row: usize) -> f32 {
        let row = if self.layout.spec.factor == Factor::PerRow { self.storage.rows.stored(row) } else { 0 };
        let Some(factor) = &self.arrays.factor else { return 1.0 };
        // A quantizer divides by the largest weight, so a matrix of zeros has an infinite divisor.
        let is_dead = self.layout.spec.factor == Factor::Divisor && factor.raw_value(row, 0) == f32::INFINITY;
        if is_dead { f32::INFINITY } else { factor.value(row, 0) }
    }

    fn bias(&self, row: usize) -> f32 {
        self.arrays.bias.as_ref().map_or(0.0, |bias| bias.value(self.storage.bias_rows.stored(row), 0))
    }

    fn column_order(&self) -> &[u16] {
        &self.order
    }
}
