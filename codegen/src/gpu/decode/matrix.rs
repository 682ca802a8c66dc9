//! What the kernels know of one matrix: its constants, and the programs that decode a granule.

use ftgen_formats::{BLOCK, Codes, Factor, Flags, Float, GRANULE, Grid, MatrixLayout, Role, TILE_ROWS};
use serde::Serialize;

use crate::gpu::print;
use crate::gpu::table::{Table, flag_bit, grid_entries};
use crate::graph::{BlockReader, Decoder, Graph, IntOp, Op, Operand, Value};

pub const GRANULES: usize = BLOCK / GRANULE;

/// The context of `gpu/decode/matrix.cu.tera`.
#[derive(Serialize)]
pub struct Matrix {
    pub name: &'static str,
    title: String,
    operand: &'static str,
    constants: Vec<String>,
    header_lines: Vec<HeaderLine>,
    shared_values: Vec<SharedValue>,
    table: Option<String>,
    /// The codebook, as lines of C.
    grid: Vec<String>,
    programs: [Program; 2],
    #[serde(skip)]
    pub layout: MatrixLayout,
    /// Where gate and up run as one matrix, that is from a tile of one to a tile of the other.
    pub tile_stride: usize,
    /// Of one plane of a granule's input, with its terms.
    pub input_words: usize,
    pub grid_bytes: usize,
}

/// Where a matrix stands in its layer.
pub struct Place<'a> {
    pub name: &'static str,
    pub layout: &'a MatrixLayout,
    /// The up matrix, if its tiles alternate with these and decode alike.
    pub partner: Option<&'a MatrixLayout>,
    pub is_up: bool,
}

#[derive(Serialize)]
struct HeaderLine {
    offset: usize,
    bytes: usize,
}

#[derive(Serialize)]
struct SharedValue {
    word: usize,
    offset: usize,
}

/// A function of the granule's number. Granules that decode alike share a case.
#[derive(Serialize)]
struct Program {
    signature: &'static str,
    cases: Vec<Case>,
}

#[derive(Serialize)]
struct Case {
    granules: Vec<usize>,
    lines: Vec<String>,
}

/// How decoded weights meet their inputs.
struct Products {
    /// A struct of `gpu/decode/operands.cu.tera`.
    operand: &'static str,
    /// Of a granule.
    words: usize,
    /// Nibble `i` is the column, among eight, that decoding puts in place `i`.
    order: u32,
    /// What a weight's value exceeds its unsigned operand by.
    offset: i32,
    /// What a weight's value exceeds its float operand by, as a power of two.
    unit_log2: i32,
}

impl Products {
    fn of(codes: Codes) -> Self {
        let plain = |operand, words| Self { operand, words, order: 0x7654_3210, offset: 0, unit_log2: 0 };
        match codes {
            Codes::Integer(integer) => Self { offset: integer.offset, ..plain("Int8", 8) },
            Codes::Table(_) | Codes::Codebook(_) => {
                let offset = Table::of(codes).map_or(0, |table| -table.centre);
                Self { order: 0x7362_5140, offset, ..plain("Int8", 8) }
            }
            Codes::Float(Float::F32) => plain("Single", 32),
            Codes::Float(Float::Bf16) => plain("Brain", 16),
            Codes::Float(Float::F16) => plain("Half", 16),
            Codes::Float(float) => {
                Self { order: 0x7564_3120, unit_log2: if float == Float::E4m3 { 8 } else { 0 }, ..plain("Half", 16) }
            }
        }
    }
}

impl Matrix {
    pub fn new(place: &Place) -> Self {
        let layout = place.layout;
        let (format, block) = (&layout.spec.format, &layout.block);
        let (products, groups) = (Products::of(format.codes), Decoder::groups(format));
        let (has_zero, has_min) = (format.field(Role::Zero).is_some(), format.field(Role::Min).is_some());
        // A granule's terms: its step, then for each group a correction, a sum and a scaled sum, as far as needed.
        let sums = 1 + groups * usize::from(products.offset != 0);
        let scaled_sums = sums + groups * usize::from(has_zero);
        let terms = (scaled_sums + groups * usize::from(has_min)).next_power_of_two();

        let shared = block.headers.iter().filter(|header| header.field.shared).map(|header| header.field.count());
        let shared_value = |index| SharedValue { word: block.header_lines.len() + index, offset: 4 * index };
        let shared_values: Vec<_> = (0..shared.sum()).map(shared_value).collect();
        let grid = grid_entries(format.codes);

        let matrices = 1 + usize::from(place.partner.is_some());
        let tile_stride = layout.tile_stride / matrices;
        let affine = |layout: &MatrixLayout| layout.factor_offset.or(layout.bias_offset).unwrap_or(0);
        let numbers = [
            ("MATRICES", matrices),
            ("SIDE", place.is_up.into()),
            ("TILES", layout.rows / TILE_ROWS * matrices),
            ("FIRST_TILE", layout.first_tile),
            ("TILE_STRIDE", tile_stride),
            ("BLOCKS", layout.blocks()),
            ("BLOCK_BYTES", block.stride()),
            ("ROW_GRANULES", layout.columns / GRANULE),
            ("HEADER_WORDS", (block.header_lines.len() + shared_values.len()).max(1)),
            ("CODES_OFFSET", block.codes_offset),
            ("CODE_WORDS", format.codes.words()),
            ("GRID_ENTRIES", grid.len()),
            ("GROUPS", groups),
            ("TERMS", terms),
            ("CORRECTIONS", 1),
            ("SUMS", sums),
            ("SCALED_SUMS", scaled_sums),
            ("FACTOR_OFFSET", layout.factor_offset.unwrap_or(0)),
            ("BIAS_OFFSET", layout.bias_offset.unwrap_or(0)),
            ("NEXT_AFFINE", place.partner.map_or(0, |partner| affine(partner) - affine(layout))),
            ("ORDER_OFFSET", layout.order_offset.unwrap_or(0)),
        ];
        let mut constants: Vec<_> = numbers.iter().map(|(name, value)| format!("int {name} = {value}")).collect();
        constants.extend([
            format!("u32 ORDER = {:#x}", products.order),
            format!("int OFFSET = {}", products.offset),
            format!("float UNIT = 0x1p{}f", format.unit_log2 + products.unit_log2),
            format!("bool HAS_ZERO = {has_zero}, HAS_MIN = {has_min}"),
            format!("bool ROW_FACTORS = {}", layout.spec.factor == Factor::PerRow),
        ]);

        let hex_line = |entries: &[u32]| entries.iter().map(|entry| format!("{entry:#010x}")).collect::<Vec<_>>();
        let codes = "decode_codes(int granule, const u32* header, const u32* codes, const u32* grid, u32* operands)";
        let fields = "decode_fields(int granule, const u32* header, Fields& fields)";
        Self {
            name: place.name,
            title: format!("{} x {} in {}", layout.rows * matrices, layout.columns, format.name),
            operand: products.operand,
            constants,
            header_lines: block.header_lines.iter().map(|l| HeaderLine { offset: l.offset, bytes: l.bytes }).collect(),
            shared_values,
            table: Table::of(format.codes).map(|table| table.words),
            grid: grid.chunks(8).map(|entries| hex_line(entries).join(", ")).collect(),
            programs: [Program::new(codes, layout, decode_codes), Program::new(fields, layout, decode_fields)],
            layout: layout.clone(),
            tile_stride,
            input_words: products.words + terms,
            grid_bytes: 4 * grid.len(),
        }
    }
}

/// The statements that end a function, and the values that they use.
#[derive(Default)]
struct Results {
    values: Vec<Value>,
    uses: Vec<String>,
}

impl Results {
    fn name(&mut self, value: Value) -> String {
        self.values.push(value);
        print::word(value)
    }
}

impl Program {
    fn new(signature: &'static str, layout: &MatrixLayout, build: fn(&mut Decoder) -> Results) -> Self {
        let (format, block) = (&layout.spec.format, &layout.block);
        let mut cases: Vec<Case> = Vec::new();
        for granule in 0..GRANULES {
            let (mut graph, reader) = (Graph::default(), BlockReader { layout: block, granule });
            let results = build(&mut Decoder { graph: &mut graph, format, layout: block, reader: &reader });
            let leaf = |op| match op {
                Op::Line(line) => match block.header_lines.iter().position(|header| *header == line) {
                    Some(word) => format!("header[{word}]"),
                    None => format!("codes[{}]", (line.offset - block.bytes(granule)) / (4 * TILE_ROWS)),
                },
                Op::Shared(offset) => format!("header[{}]", block.header_lines.len() + offset / 4),
                _ => unreachable!("decoding reads nothing but its block"),
            };
            let lines = [print::statements(&graph, &results.values, &leaf), results.uses].concat();
            match cases.iter_mut().find(|case| case.lines == lines) {
                Some(case) => case.granules.push(granule),
                None => cases.push(Case { granules: vec![granule], lines }),
            }
        }
        Self { signature, cases }
    }
}

fn decode_codes(decoder: &mut Decoder) -> Results {
    if let Codes::Codebook(grid) = decoder.format.codes {
        return decode_codebook(decoder, grid);
    }
    let operand = decoder.operand();
    let graph = &mut *decoder.graph;
    let words = match operand {
        Operand::Nibbles { words, .. } => {
            let look_up = |(index, &word)| format!("look_up({}, operands + {});", print::word(word), 2 * index);
            return Results { uses: words.iter().enumerate().map(look_up).collect(), values: words };
        }
        Operand::Quads { words, integer } => {
            words.into_iter().map(|quad| graph.int_by(IntOp::Shl, quad, integer.step.ilog2())).collect()
        }
        // An 8-bit word makes two pairs of f16: of its even bytes, and of its odd ones.
        Operand::Floats { words, float: Float::E4m3 } => {
            let widen = |(index, &word)| {
                let (word, even, odd) = (print::word(word), 2 * index, 2 * index + 1);
                format!(
                    "operands[{even}] = widen_e4m3<10>({word}, {word} << 8), operands[{odd}] = widen_e4m3<10>({word} >> 8, {word});"
                )
            };
            return Results { uses: words.iter().enumerate().map(widen).collect(), values: words };
        }
        Operand::Floats { words, float: Float::E5m2 } => {
            words.into_iter().flat_map(|word| [0, 8].map(|bit| graph.moved(word, bit, 8, 0xff00_ff00))).collect()
        }
        Operand::Floats { words, .. } => words,
    };
    let assign = |(index, &word)| format!("operands[{index}] = {};", print::word(word));
    Results { uses: words.iter().enumerate().map(assign).collect(), values: words }
}

/// These formats are bound by the integer unit, so the look-up of an index's low byte is left to `grid_entry`.
fn decode_codebook(decoder: &mut Decoder, grid: Grid) -> Results {
    let (flags, flag_bit, runs) = (decoder.flag_word(grid.flags()), flag_bit(grid), 8 / grid.width());
    let mut results = Results::default();
    for octet in 0..GRANULE / 8 {
        // One flag for all has the same bits at every shift.
        let first_bit = if grid.flags() == Flags::PerGranule { flag_bit } else { octet };
        let mut codes = results.name(decoder.graph.moved(flags, first_bit, flag_bit, 0x1111_1111 << flag_bit));
        for run in octet * runs..(octet + 1) * runs {
            let high = decoder.layout.header(Role::IndexHigh).map_or("0".into(), |header| {
                let (word, at) = decoder.reader.field_bits(decoder.graph, header, run);
                results.name(decoder.graph.moved(word, at, 10, ((1 << grid.index_bits()) - 256) << 2))
            });
            let shift = if run % runs == 0 { "" } else { " * 16" };
            codes += &format!(" + grid_entry(grid, codes[{}], {}, {high}){shift}", run / 4, run % 4);
        }
        results.uses.push(format!("look_up({codes}, operands + {});", 2 * octet));
    }
    results
}

fn decode_fields(decoder: &mut Decoder) -> Results {
    let grouped = [(Role::Scale, "scale", 1.0), (Role::Min, "min", 0.0), (Role::Zero, "zero", 0.0)];
    let mut wanted =
        vec![(Role::BlockScale, 0, "block_scale".into(), 1.0), (Role::BlockMin, 0, "block_min".into(), 1.0)];
    for group in 0..Decoder::groups(decoder.format) {
        wanted.extend(grouped.map(|(role, name, absent)| (role, group, format!("{name}[{group}]"), absent)));
    }
    let assign = |(role, group, name, absent): (Role, usize, String, f32)| {
        let value = decoder.field(role, group).unwrap_or_else(|| decoder.graph.real(absent));
        (value, format!("fields.{name} = {};", print::float(value)))
    };
    let (values, uses) = wanted.into_iter().map(assign).unzip();
    Results { values, uses }
}
