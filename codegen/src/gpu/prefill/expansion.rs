//! How a matrix's stored words become operands: which of the template's recipes applies, and the programs that feed it.

use std::cell::RefCell;

use ftgen_core::abi::prefill;
use ftgen_formats::{Codes, Encoding, Field, Float, Format, GRANULE, Header, Integer, MatrixLayout, Role};
use serde::Serialize;

use crate::gpu::print;
use crate::gpu::table::{Table, flag_bit, grid_entries};
use crate::graph::FloatOp::{Add, Mul};
use crate::graph::{Decoder, Graph, Op, Operand, Reader, Value};

/// E2M1 in halves.
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// Some paired recipes need a gain of 2^120 or more, which would overflow a scale. This much of it is left to the
/// epilogue, so that scales up to 2^48 fit, or 2^42 for integers, and weights down to 2^-78 stay normal.
const DEFERRED_LOG2: i32 = 48;

/// The template's `Expansion`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Recipe {
    Stored,
    F32,
    F16,
    Bf16,
    E4m3,
    E5m2,
    Bytes,
    Table,
    PairedBytes,
    PairedCentred,
    PairedTable,
    PairedE4m3,
    PairedE2m1,
    NarrowStored,
    NarrowIntegers,
    NarrowE2m1,
}

impl Recipe {
    fn of(format: &Format, paired: bool) -> Self {
        // 128 plus a zero point must be exact in bf16.
        let small_zero = |codes: Integer| match format.field(Role::Zero).map(|field| field.encoding) {
            Some(Encoding::Integer(zero)) => zero.value(zero.mask()) - codes.offset <= 128,
            _ => true,
        };
        let is_shifted = [Role::Zero, Role::Min].iter().any(|&role| format.field(role).is_some());
        let is_centred = |Integer { offset, step, .. }| {
            !is_shifted && [offset, step].iter().all(|number| number.unsigned_abs().is_power_of_two())
        };
        match format.codes {
            Codes::Integer(codes) if paired && is_centred(codes) => Self::PairedCentred,
            Codes::Integer(codes) if paired && codes.bits < 8 && small_zero(codes) => Self::PairedBytes,
            Codes::Integer(_) => Self::Bytes,
            Codes::Table(E2M1) if paired && format.field(Role::Min).is_none() => Self::PairedE2m1,
            Codes::Table(_) | Codes::Codebook(_) if paired && !is_shifted => Self::PairedTable,
            Codes::Table(_) | Codes::Codebook(_) => Self::Table,
            Codes::Float(Float::Bf16) if format.fields.is_empty() => Self::Stored,
            Codes::Float(Float::Bf16) => Self::Bf16,
            Codes::Float(Float::F16) => Self::F16,
            Codes::Float(Float::E4m3) if paired => Self::PairedE4m3,
            Codes::Float(Float::E4m3) => Self::E4m3,
            Codes::Float(Float::E5m2) => Self::E5m2,
            Codes::Float(Float::F32 | Float::E8m0) => Self::F32,
        }
    }

    /// The recipe that gives a row's weights of one step exactly, as E4M3 numbers times one factor.
    fn narrow(format: &Format) -> Option<Self> {
        let has_one_factor = format.fields.iter().all(|field| field.role != Role::Min && field.period >= 4 * GRANULE);
        let is_power_of_two = |field: &Field| field.encoding == Encoding::Float(Float::E8m0) && field.period >= GRANULE;
        let zeros = match format.field(Role::Zero).map(|field| field.encoding) {
            Some(Encoding::Integer(zero)) => [zero.offset, zero.value(zero.mask())],
            _ => [0; 2],
        };
        match format.codes {
            Codes::Float(Float::E4m3) if has_one_factor => Some(Self::NarrowStored),
            // E4M3 holds every integer up to 16.
            Codes::Integer(Integer { bits: ..=4, step: 1, offset })
                if has_one_factor && zeros.iter().all(|zero| (0..=16).contains(&(zero - offset))) =>
            {
                Some(Self::NarrowIntegers)
            }
            Codes::Table(E2M1) if matches!(&format.fields[..], [scale] if is_power_of_two(scale)) => {
                Some(Self::NarrowE2m1)
            }
            _ => None,
        }
    }

    /// The powers of two that the scale and the epilogue make up for.
    const fn gains(self) -> (i32, i32) {
        match self {
            Self::E4m3 => (8, 0),
            Self::PairedCentred | Self::PairedTable => (133 - DEFERRED_LOG2, DEFERRED_LOG2),
            Self::PairedE4m3 => (120 - DEFERRED_LOG2, DEFERRED_LOG2),
            Self::PairedE2m1 => (127 - DEFERRED_LOG2, DEFERRED_LOG2),
            Self::NarrowIntegers => (0, 9),
            Self::NarrowE2m1 => (0, -5),
            _ => (0, 0),
        }
    }
}

pub fn fits_e4m3(format: &Format) -> bool {
    Recipe::narrow(format).is_some()
}

/// The columns that a lane decodes in a step: a granule, or half of one where that would crowd shared memory.
pub const fn run(format: &Format) -> usize {
    if format.codes.words() > 8 { GRANULE / 2 } else { GRANULE }
}

/// The code words of a run.
pub const fn run_words(format: &Format) -> usize {
    format.codes.words() * run(format) / GRANULE
}

/// Names a run's bits as inputs: its code words, then each field as it is first asked for.
struct RunReader<'a> {
    format: &'a Format,
    /// The arguments of the template's `read_field`, after the input's number.
    fields: RefCell<Vec<String>>,
}

impl Reader for RunReader<'_> {
    fn code_word(&self, graph: &mut Graph, word: usize) -> Value {
        graph.push(Op::Input(word))
    }

    fn field_bits(&self, graph: &mut Graph, header: &Header, index: usize) -> (Value, usize) {
        let (field, bits) = (header.field, header.field.encoding.bits());
        // One read serves all of a run's values if they fit a word.
        let values = (run(self.format) / field.period).max(1);
        let merged = if values * bits <= 32 { values } else { 1 };
        let (width, period) = (merged * bits, merged * field.period);
        let read = format!("{}, {width}, {period}, {}, {}", header.first_bit, index / merged, field.shared);
        let mut fields = self.fields.borrow_mut();
        let number = fields.iter().position(|known| *known == read).unwrap_or(fields.len());
        if number == fields.len() {
            fields.push(read);
        }
        (graph.push(Op::Input(run_words(self.format) + number)), index % merged * bits)
    }
}

/// What `pass.cu.tera` needs to know of a format.
#[derive(Serialize)]
pub struct Expansion {
    recipe: Recipe,
    /// Multiplies a row's sum.
    unit: String,
    /// The code from which paired arithmetic measures, or 0 where the zero point serves.
    middle: u32,
    inputs: usize,
    first_use: Vec<usize>,
    table: Option<String>,
    grid: Vec<u32>,
    fields: Vec<String>,
    /// Function bodies that return each group's `Affine`, and each word of the operand.
    groups: Vec<String>,
    words: Vec<String>,
}

impl Expansion {
    /// `paired` allows bf16 arithmetic, which is cheaper and rounds scales too. A codebook is called `grid_name`.
    pub fn new(matrix: &MatrixLayout, operand: prefill::Operand, paired: bool, grid_name: &str) -> Self {
        let format = &matrix.spec.format;
        let recipe = match operand {
            prefill::Operand::Bf16 => Recipe::of(format, paired),
            prefill::Operand::E4m3 => Recipe::narrow(format).expect("the operand was chosen by the formats"),
        };
        let (gain, deferred) = recipe.gains();
        let (mut graph, reader) = (Graph::default(), RunReader { format, fields: RefCell::default() });
        let mut decoder = Decoder { graph: &mut graph, format, layout: &matrix.block, reader: &reader };
        let mut words = match format.codes {
            Codes::Codebook(grid) => decoder.codebook(grid, flag_bit(grid)),
            _ => match decoder.operand() {
                Operand::Quads { words, .. } | Operand::Nibbles { words, .. } | Operand::Floats { words, .. } => words,
            },
        };
        let table = Table::of(format.codes);
        let codes = match format.codes {
            Codes::Integer(integer) => integer,
            _ => Integer::new(8, table.as_ref().map_or(0, |table| -table.centre)),
        };
        words.truncate(words.len() * run(format) / GRANULE);
        let groups = if run(format) == GRANULE { Decoder::groups(format) } else { 1 };
        let groups: Vec<_> = (0..groups).map(|group| affine(&mut decoder, group, codes, gain)).collect();

        let slices = run(format) * operand.bytes() / 8;
        let first_use = |input| {
            let uses = |word: &Value| graph.needed(&[*word]).iter().any(|(_, op)| *op == Op::Input(input));
            words.iter().position(uses).map_or(0, |word| word * slices / words.len())
        };
        let body = |results: &[Value], returned: String| {
            let input = |op| if let Op::Input(index) = op { format!("in[{index}]") } else { unreachable!("{op:?}") };
            let lines = print::statements(&graph, results, &input).into_iter().chain([format!("return {returned};")]);
            lines.collect::<Vec<_>>().join(" ").replace("grid[", &format!("{grid_name}["))
        };
        let affine_body = |values: &[Value; 3]| body(values, format!("{{ {} }}", values.map(print::float).join(", ")));
        let fields = reader.fields.take();
        let numbered = |(number, read)| format!("{}, {read}", run_words(format) + number);
        Self {
            recipe,
            unit: format!("0x1p{}f", format.unit_log2 + deferred),
            middle: if codes.step == 1 && format.field(Role::Min).is_none() { 0 } else { 1 << (codes.bits - 1) },
            inputs: run_words(format) + fields.len(),
            first_use: (0..run_words(format)).map(first_use).collect(),
            table: table.map(|table| table.words),
            grid: grid_entries(format.codes),
            fields: fields.iter().enumerate().map(numbered).collect(),
            groups: groups.iter().map(affine_body).collect(),
            words: words.iter().map(|&word| body(&[word], print::word(word))).collect(),
        }
    }
}

/// `[scale, centre, min]` such that `weight = (stored - centre) * scale - min`, with the scale times `2^gain`.
fn affine(decoder: &mut Decoder, group: usize, codes: Integer, gain: i32) -> [Value; 3] {
    let [scale, block_scale, zero, min, block_min] =
        [Role::Scale, Role::BlockScale, Role::Zero, Role::Min, Role::BlockMin].map(|role| decoder.field(role, group));
    let graph = &mut *decoder.graph;
    let step = codes.step as f32;
    let constant = graph.real(step * 2f32.powi(gain));
    let scale = [block_scale, scale].into_iter().flatten().fold(constant, |a, b| graph.float(Mul, a, b));
    let zero = zero.unwrap_or_else(|| graph.real(0.0));
    let stored_zero = graph.float_by(Add, zero, -codes.offset as f32);
    let min = match (min, block_min) {
        (Some(min), Some(block_min)) => graph.float(Mul, min, block_min),
        (min, _) => min.unwrap_or_else(|| graph.real(0.0)),
    };
    [scale, graph.float_by(Mul, stored_zero, step.recip()), min]
}
