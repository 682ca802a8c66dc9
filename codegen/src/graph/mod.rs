//! Straight-line programs on 32-bit lanes, which each target prints in its own language.
//!
//! A lane is one row of a tile: a vector element on the CPU, a register on the GPU. Values have no type; an op reads
//! their bits as an integer or as an f32. Equal ops are built once, so asking twice for a field costs nothing.

mod activation;
mod decode;

use std::collections::HashMap;

pub use activation::{activation, activation_with};
pub use decode::{BlockReader, Decoder, Operand, Reader};
use ftgen_formats::Line;

/// The result of an op: its place in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The printed function's n-th argument.
    Input(usize),
    Const(u32),
    /// The row's part of a line of the block, zero-extended.
    Line(Line),
    /// The u32 at this offset of the block, the same for every row.
    Shared(usize),
    Int(IntOp, Value, Value),
    /// The low word of `(high:low) >> shift`, for a shift below 32.
    Funnel {
        low: Value,
        high: Value,
        shift: Value,
    },
    /// The codebook's entry at an index.
    Grid(Value),
    /// The f16 in the low 16 bits, as an f32. The high bits are ignored.
    Half(Value),
    /// The E4M3 of a clean byte with no sign, as an f32. Code 0x7F is a NaN or 480, as the target likes.
    E4m3(Value),
    /// A signed integer of at most 24 bits, as an f32.
    ToFloat(Value),
    Float(FloatOp, Value, Value),
    /// `a * b + c`, rounded once.
    Fma(Value, Value, Value),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IntOp {
    And,
    Or,
    Xor,
    Add,
    Mul,
    Shl,
    /// Logical.
    Shr,
}

/// IEEE operations, never contracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatOp {
    Add,
    Mul,
    Div,
    /// `b < a ? b : a`, so a NaN in `a` stays.
    Min,
    /// `b > a ? b : a`
    Max,
}

impl Op {
    pub fn operands(self) -> Vec<Value> {
        match self {
            Self::Input(_) | Self::Const(_) | Self::Line(_) | Self::Shared(_) => vec![],
            Self::Grid(a) | Self::Half(a) | Self::E4m3(a) | Self::ToFloat(a) => vec![a],
            Self::Int(_, a, b) | Self::Float(_, a, b) => vec![a, b],
            Self::Fma(a, b, c) | Self::Funnel { low: a, high: b, shift: c } => vec![a, b, c],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    ops: Vec<Op>,
    known: HashMap<Op, Value>,
}

impl Graph {
    pub fn push(&mut self, op: Op) -> Value {
        *self.known.entry(op).or_insert_with(|| {
            self.ops.push(op);
            Value(self.ops.len() - 1)
        })
    }

    pub fn op(&self, value: Value) -> Op {
        self.ops[value.0]
    }

    /// The ops that these results need, each after its operands.
    pub fn needed(&self, results: &[Value]) -> Vec<(Value, Op)> {
        let mut live = vec![false; self.ops.len()];
        results.iter().for_each(|result| live[result.0] = true);
        for index in (0..self.ops.len()).rev() {
            if live[index] {
                self.ops[index].operands().iter().for_each(|operand| live[operand.0] = true);
            }
        }
        (0..self.ops.len()).filter(|&index| live[index]).map(|index| (Value(index), self.ops[index])).collect()
    }

    pub fn real(&mut self, value: f32) -> Value {
        self.push(Op::Const(value.to_bits()))
    }

    pub fn int(&mut self, op: IntOp, a: Value, b: Value) -> Value {
        self.push(Op::Int(op, a, b))
    }

    /// An integer op with a constant; one that changes nothing is left out.
    pub fn int_by(&mut self, op: IntOp, a: Value, constant: u32) -> Value {
        let identity = match op {
            IntOp::And => u32::MAX,
            IntOp::Mul => 1,
            _ => 0,
        };
        if constant == identity {
            return a;
        }
        let constant = self.push(Op::Const(constant));
        self.int(op, a, constant)
    }

    /// Moves bit `from` to bit `to`, and keeps the bits of `mask`.
    pub fn moved(&mut self, word: Value, from: usize, to: usize, mask: u32) -> Value {
        let (op, surviving) =
            if from > to { (IntOp::Shr, u32::MAX >> (from - to)) } else { (IntOp::Shl, u32::MAX << (to - from)) };
        let shifted = self.int_by(op, word, from.abs_diff(to) as u32);
        if surviving & !mask == 0 { shifted } else { self.int_by(IntOp::And, shifted, mask) }
    }

    pub fn float(&mut self, op: FloatOp, a: Value, b: Value) -> Value {
        self.push(Op::Float(op, a, b))
    }

    pub fn float_by(&mut self, op: FloatOp, a: Value, constant: f32) -> Value {
        let constant = self.real(constant);
        self.float(op, a, constant)
    }

    pub fn fma(&mut self, a: Value, b: Value, c: Value) -> Value {
        self.push(Op::Fma(a, b, c))
    }
}
