//! From a format's descriptor to the program that decodes a granule.

use ftgen_formats::{BlockLayout, Codes, Encoding, Flags, Float, Format, GRANULE, Grid, Header, Integer, Role};

use super::IntOp::{Add, Mul, Or, Shl, Xor};
use super::{Graph, Op, Value};

/// A granule's 32 weights before scaling, in the form nearest to how they are stored.
#[derive(Clone, Debug)]
pub enum Operand {
    /// Word `q` holds columns `4q..4q + 4` as unsigned bytes, the stored numbers of `integer`.
    Quads { words: Vec<Value>, integer: Integer },
    /// Word `o` holds table indices: column `8o + j` in the low nibble of byte `j`, `8o + 4 + j` in its high one.
    Nibbles { words: Vec<Value>, table: [i8; 16] },
    /// The floats in column order.
    Floats { words: Vec<Value>, float: Float },
}

/// Where a granule's bits come from.
pub trait Reader {
    fn code_word(&self, graph: &mut Graph, word: usize) -> Value;

    /// A word and the place in it of the field's `index`-th value within this granule. The other bits are arbitrary.
    fn field_bits(&self, graph: &mut Graph, header: &Header, index: usize) -> (Value, usize);
}

/// Reads a granule whose place in its block is known when generating.
pub struct BlockReader<'a> {
    pub layout: &'a BlockLayout,
    pub granule: usize,
}

impl Reader for BlockReader<'_> {
    fn code_word(&self, graph: &mut Graph, word: usize) -> Value {
        graph.push(Op::Line(self.layout.code_line(self.granule, word)))
    }

    fn field_bits(&self, graph: &mut Graph, header: &Header, index: usize) -> (Value, usize) {
        let bits = header.field.encoding.bits();
        let bit = header.first_bit + (self.granule * GRANULE / header.field.period + index) * bits;
        if header.field.shared {
            return (graph.push(Op::Shared(bit / 8)), 0);
        }
        let low = graph.push(Op::Line(self.layout.header_lines[bit / 32]));
        if bit % 32 + bits <= 32 {
            return (low, bit % 32);
        }
        let high = graph.push(Op::Line(self.layout.header_lines[bit / 32 + 1]));
        let shift = graph.push(Op::Const(bit as u32 % 32));
        (graph.push(Op::Funnel { low, high, shift }), 0)
    }
}

/// Builds one granule's decoding into a graph.
pub struct Decoder<'a> {
    pub graph: &'a mut Graph,
    pub format: &'a Format,
    pub layout: &'a BlockLayout,
    pub reader: &'a dyn Reader,
}

impl Decoder<'_> {
    /// The groups of a granule: two if a scale, min or zero point changes every 16 columns, else one.
    pub fn groups(format: &Format) -> usize {
        let fine = |role| format.field(role).is_some_and(|field| field.period < GRANULE);
        if [Role::Scale, Role::Min, Role::Zero].into_iter().any(fine) { 2 } else { 1 }
    }

    pub fn operand(&mut self) -> Operand {
        let stored = (0..self.format.codes.words()).map(|word| self.reader.code_word(self.graph, word)).collect();
        match self.format.codes {
            Codes::Integer(integer) => Operand::Quads { words: self.quads(stored), integer },
            Codes::Table(table) => Operand::Nibbles { words: stored, table },
            Codes::Codebook(grid) => Operand::Nibbles { words: self.codebook(grid, 3), table: grid.table() },
            Codes::Float(float) => Operand::Floats { words: stored, float },
        }
    }

    /// A group's field as an f32, if the format has it.
    pub fn field(&mut self, role: Role, group: usize) -> Option<Value> {
        let Encoding::Float(float) = self.format.field(role)?.encoding else {
            let integer = self.integer_field(role, group)?;
            return Some(self.graph.push(Op::ToFloat(integer)));
        };
        let (word, at) = self.group_bits(role, group)?;
        let graph = &mut *self.graph;
        let (op, bits): (fn(Value) -> Op, _) = match float {
            Float::F32 => return Some(word),
            Float::Bf16 => return Some(graph.moved(word, at, 16, 0xffff_0000)),
            // Code 0 gives 0 rather than 2^-127, a difference that no sum can see.
            Float::E8m0 => return Some(graph.moved(word, at, 23, 0xff << 23)),
            Float::F16 => (Op::Half, graph.moved(word, at, 0, u32::MAX)),
            Float::E5m2 => (Op::Half, graph.moved(word, at, 8, 0xff00)),
            Float::E4m3 => (Op::E4m3, graph.moved(word, at, 0, 0xff)),
        };
        Some(graph.push(op(bits)))
    }

    /// A group's field as a signed integer, if the format has it as one.
    pub fn integer_field(&mut self, role: Role, group: usize) -> Option<Value> {
        let Encoding::Integer(integer) = self.format.field(role)?.encoding else { return None };
        let (word, at) = self.group_bits(role, group)?;
        let doubling = integer.step.ilog2() as usize;
        let stepped = self.graph.moved(word, at, doubling, integer.mask() << doubling);
        Some(self.graph.int_by(Add, stepped, integer.offset as u32))
    }

    /// A word, and the place in it of a group's field.
    pub fn group_bits(&mut self, role: Role, group: usize) -> Option<(Value, usize)> {
        let header = self.layout.header(role)?;
        let index = if header.field.period < GRANULE { group } else { 0 };
        Some(self.reader.field_bits(self.graph, header, index))
    }

    fn quads(&mut self, stored: Vec<Value>) -> Vec<Value> {
        let mut quads = Vec::new();
        for pieces in &self.layout.quads {
            let (mut quad, mut filled) = (None, 0);
            for piece in pieces {
                let part = self.graph.moved(stored[piece.word], piece.shift, filled, piece.mask() << filled);
                quad = Some(quad.map_or(part, |low| self.graph.int(Or, low, part)));
                filled += piece.bits;
            }
            quads.extend(quad);
        }
        quads
    }

    /// The granule's `run`-th codebook index.
    pub fn grid_index(&mut self, grid: Grid, run: usize) -> Value {
        let word = self.reader.code_word(self.graph, run / 4);
        let low = self.graph.moved(word, run % 4 * 8, 0, 0xff);
        let Some(header) = self.layout.header(Role::IndexHigh) else { return low };
        let (word, at) = self.reader.field_bits(self.graph, header, run);
        let high = self.graph.moved(word, at, 8, (1 << grid.index_bits()) - 256);
        self.graph.int(Or, low, high)
    }

    /// The granule's 4-bit codes: magnitudes, and flags at this bit.
    pub fn codebook(&mut self, grid: Grid, flag_bit: usize) -> Vec<Value> {
        let flags = self.flag_word(grid.flags());
        let runs = 8 / grid.width();
        let octet = |octet: usize| {
            let mut word = self.graph.moved(flags, octet, flag_bit, 0x1111_1111 << flag_bit);
            for run in 0..runs {
                let index = self.grid_index(grid, octet * runs + run);
                let entry = self.graph.push(Op::Grid(index));
                let placed = self.graph.int_by(Shl, entry, 4 * run as u32);
                word = self.graph.int(Or, word, placed);
            }
            word
        };
        (0..GRANULE / 8).map(octet).collect()
    }

    /// See [`Flags`].
    pub fn flag_word(&mut self, kind: Flags) -> Value {
        let (word, at) = self.group_bits(Role::Flags, 0).expect("a codebook format has flags");
        let graph = &mut *self.graph;
        let stored = graph.moved(word, at, 0, u32::MAX >> (32 - kind.bits()));
        match kind {
            Flags::PerWeight => stored,
            Flags::PerOctet => graph.int_by(Mul, stored, 0x1111_1111),
            Flags::PerGranule => graph.int_by(Mul, stored, u32::MAX),
            Flags::EvenParity => {
                let mut folded = stored;
                for shift in [16, 8, 4] {
                    let shifted = graph.int_by(Shl, folded, shift);
                    folded = graph.int(Xor, folded, shifted);
                }
                let parity = graph.moved(folded, 0, 0, 0xf000_0000);
                graph.int(Or, stored, parity)
            }
        }
    }
}
