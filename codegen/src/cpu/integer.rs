//! Integer, table and codebook formats: from a granule to the bytes that a tier's dot product takes.

use ftgen_formats::{Codes, Encoding, Format, Integer, MatrixLayout, Role};
use serde::Serialize;

use super::Settings;
use super::codebook::Codebook;
use super::input::Input;
use super::isa::Dot;
use super::print::{Printer, Type, splat};
use super::walk::{GRANULES, Prefetch, Walk};
use crate::graph::{BlockReader, Decoder, Graph, IntOp, Operand, Value};

/// The context of `integer.ll.tera`.
#[derive(Serialize)]
pub struct IntegerFormat {
    name: String,
    symbol: String,
    pub input: Input,
    most_inputs: usize,
    walk: Walk,
    groups: usize,
    min: bool,
    zero: bool,
    /// Whether a scale is an integer, in both halves of each word.
    whole_scales: bool,
    /// Whether the blocked path multiplies the bytes by their scales once, when it decodes them.
    folds_scales: bool,
    codebook: Option<Codebook>,
    #[serde(flatten)]
    bytes: Bytes,
    /// What a decoded granule consists of, as a function's parameters.
    parameters: Vec<String>,
    granules: Vec<Granule>,
    block: BlockFields,
}

/// How weights become the dot product's bytes.
#[derive(Clone, Copy, Serialize)]
struct Bytes {
    /// `value = byte + offset`
    offset: i32,
    signed: bool,
    /// With 16-bit sums, the primitive to call and how many quads it adds up before they are widened.
    /// Otherwise `run` is 0.
    multiply: &'static str,
    run: usize,
    /// Whether a group's whole dot product fits a pair of 16-bit sums. They start from the offset's share, and may
    /// wrap on the way.
    paired: bool,
    /// The largest size of a value.
    #[serde(skip)]
    size: i32,
}

#[derive(Serialize)]
struct Granule {
    code: String,
    results: Vec<String>,
    prefetches: Vec<Prefetch>,
}

#[derive(Serialize)]
struct BlockFields {
    code: String,
    scale: String,
    min: String,
}

impl Bytes {
    fn new(codes: Codes, dot: Dot, groups: usize) -> Self {
        let range = |table: [i8; 16]| table.into_iter().fold((0, 0), |(low, high), v| (v.min(low), v.max(high)));
        let (least, most) = match codes {
            Codes::Table(table) => (range(table).0.into(), range(table).1.into()),
            Codes::Codebook(grid) => return Self::new(Codes::Table(grid.table()), dot, groups),
            Codes::Integer(integer) => (integer.offset, integer.value(integer.mask())),
            Codes::Float(_) => unreachable!("floats have kernels of their own"),
        };
        // A pair of products is at most 2 * span * 127.
        let (span, quads) = (most - least, 8 / groups);
        let run = (i32::from(i16::MAX) / (2 * 127 * span.max(1))) as usize;
        let centred = match codes {
            Codes::Integer(_) if span > 127 => least + 128,
            Codes::Integer(_) => least,
            _ => 0,
        };
        let size = most.max(-least);
        let paired = dot == Dot::Pairs && 2 * 127 * size * quads as i32 <= i16::MAX.into();
        let (offset, signed, multiply, run) = match dot {
            Dot::Signed => (centred, true, "multiply", 0),
            Dot::Unsigned => (least, false, "multiply", 0),
            Dot::Pairs if paired => (least, false, "multiply", 0),
            Dot::Pairs if run == 0 => (centred, true, "multiply_signed", 1),
            Dot::Pairs => (least, false, "multiply", quads.min(1 << run.ilog2())),
        };
        Self { offset, signed, multiply, run, paired, size }
    }

    /// Whether widening a pair of sums can multiply them by the group's scale too. A granule's sum must then fit the 24
    /// bits of an f32, so that it is what floats would give.
    fn widens_by_scale(self, format: &Format) -> bool {
        let Some(scale) = integer_scale(format) else { return false };
        let largest = scale.value(scale.mask()).max(-scale.offset);
        let is_exact = i64::from(largest) * i64::from(self.size * 127 * 32) <= 1 << 24;
        self.paired && largest <= i16::MAX.into() && is_exact
    }

    /// Whether a byte can hold a weight times its scale, as Q2_K's can.
    fn can_hold_scale(self, format: &Format) -> bool {
        let Some(scale) = integer_scale(format) else { return false };
        let is_unsigned =
            self.offset == 0 && scale.offset >= 0 && matches!(format.codes, Codes::Integer(code) if code.offset == 0);
        is_unsigned && self.size * scale.value(scale.mask()) <= 127
    }

    fn table(self, values: [i8; 16]) -> [i8; 16] {
        values.map(|value| (i32::from(value) - self.offset) as i8)
    }

    /// A granule's eight quads, and the table to look them up in, if any.
    fn quads(self, decoder: &mut Decoder) -> (Vec<Value>, Option<[i8; 16]>) {
        let operand = decoder.operand();
        let graph = &mut *decoder.graph;
        match operand {
            Operand::Quads { words, integer } => {
                let quad = |word| {
                    let stepped = graph.int_by(IntOp::Shl, word, integer.step.ilog2());
                    graph.int_by(IntOp::Xor, stepped, if self.offset == integer.offset { 0 } else { 0x8080_8080 })
                };
                (words.into_iter().map(quad).collect(), None)
            }
            Operand::Nibbles { words, table } => {
                let quads = words.into_iter().flat_map(|word| [word, graph.int_by(IntOp::Shr, word, 4)]);
                (quads.collect(), Some(self.table(table)))
            }
            Operand::Floats { .. } => unreachable!("floats have kernels of their own"),
        }
    }
}

impl IntegerFormat {
    pub fn new(symbol: String, matrix: &MatrixLayout, settings: &Settings) -> Self {
        let (format, layout) = (&matrix.spec.format, &matrix.block);
        let groups = Decoder::groups(format);
        let bytes = Bytes::new(format.codes, settings.isa.dot, groups);
        let walk = Walk::new(layout, settings.isa.lanes, settings.streams);
        let has = |role| format.field(role).is_some();
        let whole_scales = bytes.widens_by_scale(format);
        let is_whole = |role| whole_scales && role == Role::Scale;
        let roles = [("scale", Role::Scale), ("min", Role::Min), ("zero", Role::Zero)];
        let fields = || {
            let present = roles.into_iter().filter(|&(_, role)| role == Role::Scale || has(role));
            present.flat_map(|(name, role)| (0..groups).map(move |group| (name, role, group)))
        };
        let codebook = match format.codes {
            Codes::Codebook(grid) => {
                Some(Codebook::new(grid, bytes.table(grid.table()), matrix, &symbol, settings.search))
            }
            _ => None,
        };
        let grid_symbol = format!("{symbol}.grid");

        let granule = |(granule, prefetches)| {
            let (mut graph, prefix) = (Graph::default(), format!("g{granule}"));
            let one = graph.real(1.0);
            let mut decoder = Decoder { graph: &mut graph, format, layout, reader: &BlockReader { layout, granule } };
            let (quads, table) = bytes.quads(&mut decoder);
            let value = |(_, role, group)| {
                let field = if is_whole(role) { Decoder::integer_field } else { Decoder::field };
                field(&mut decoder, role, group).unwrap_or(one)
            };
            let values: Vec<_> = fields().map(value).collect();
            let picked: Vec<_> = fields().map(|(_, role, group)| small_field(&mut decoder, role, group)).collect();
            let entries = |codebook: &Codebook| codebook.entries(&mut decoder, &symbol, granule, settings.isa.lanes);
            let entries = codebook.iter().flat_map(entries).collect();
            let mut printer = Printer::new(&graph, &prefix);
            (printer.grid, printer.replaced) = (&grid_symbol, entries);
            printer.moves_bits = settings.isa.has("gfni");
            let mut results = if codebook.as_ref().is_some_and(|codebook| codebook.permutes.is_some()) {
                printer.call_for_words(8, &format!("@{symbol}.quads(ptr %prepared, i64 {granule})"))
            } else {
                quads.into_iter().map(|quad| look_up(&mut printer, quad, table)).collect()
            };
            for ((value, picked), (_, role, _)) in values.into_iter().zip(picked).zip(fields()) {
                results.push(match picked.filter(|_| settings.isa.has("avx512f")) {
                    _ if is_whole(role) => in_both_halves(&mut printer, value),
                    Some((index, integer)) => pick_float(&mut printer, index, integer),
                    None => printer.typed(value, Type::Floats),
                });
            }
            Granule { code: printer.finish(Vec::new()).code, results, prefetches }
        };
        let granules = walk.prefetches(GRANULES, GRANULES).into_iter().enumerate().map(granule).collect();

        let quads = (0..8).map(|quad| format!("%words %quad{quad}"));
        let field =
            |(name, role, group)| format!("{} %{name}{group}", if is_whole(role) { "%words" } else { "%floats" });
        Self {
            name: format.name.clone(),
            input: Input::int8(settings.planes, groups, bytes.offset, bytes.paired),
            most_inputs: settings.most_routes * settings.planes,
            min: has(Role::Min),
            zero: has(Role::Zero),
            whole_scales,
            folds_scales: settings.isa.dot != Dot::Pairs && bytes.can_hold_scale(format),
            codebook,
            parameters: quads.chain(fields().map(field)).collect(),
            block: BlockFields::new(matrix),
            symbol,
            walk,
            groups,
            bytes,
            granules,
        }
    }
}

/// A scale that can be applied in integers: it is one, and no zero point comes before it.
fn integer_scale(format: &Format) -> Option<Integer> {
    let Encoding::Integer(scale) = format.field(Role::Scale)?.encoding else { return None };
    format.field(Role::Zero).is_none().then_some(scale)
}

/// A field of at most four bits, at the bottom of a word whose other bits are arbitrary.
fn small_field(decoder: &mut Decoder, role: Role, group: usize) -> Option<(Value, Integer)> {
    let Encoding::Integer(integer @ Integer { bits: ..=4, .. }) = decoder.format.field(role)?.encoding else {
        return None;
    };
    let (word, at) = decoder.group_bits(role, group)?;
    Some((decoder.graph.moved(word, at, 0, u32::MAX), integer))
}

/// One permute masks, offsets and converts it.
fn pick_float(printer: &mut Printer, index: Value, integer: Integer) -> String {
    let table: Vec<_> = (0..16).map(|bits| format!("float {}.0", integer.value(bits & integer.mask()))).collect();
    let call =
        format!("call %floats @pick_float(%floats <{}>, {})", table.join(", "), printer.typed(index, Type::Words));
    format!("%floats {}", printer.statement(&call))
}

fn in_both_halves(printer: &mut Printer, value: Value) -> String {
    let value = printer.typed(value, Type::Words);
    format!("%words {}", printer.statement(&format!("call %words @in_both_halves({value})")))
}

fn look_up(printer: &mut Printer, quad: Value, table: Option<[i8; 16]>) -> String {
    let quad = printer.typed(quad, Type::Words);
    let Some(table) = table else { return quad };
    let entries = table.map(|entry| format!("i8 {entry}")).join(", ");
    format!("%words {}", printer.statement(&format!("call %words @lookup(<16 x i8> <{entries}>, {quad})")))
}

impl BlockFields {
    fn new(matrix: &MatrixLayout) -> Self {
        let (format, layout, mut graph) = (&matrix.spec.format, &matrix.block, Graph::default());
        let mut decoder = Decoder { graph: &mut graph, format, layout, reader: &BlockReader { layout, granule: 0 } };
        let fields = [Role::BlockScale, Role::BlockMin].map(|role| decoder.field(role, 0));
        let mut printer = Printer::new(&graph, "block");
        let [scale, min] = fields.map(|field| field.map_or(splat(1.0), |field| printer.operand(field, Type::Floats)));
        Self { code: printer.finish(Vec::new()).code, scale, min }
    }
}
