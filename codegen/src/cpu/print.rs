//! Prints a graph as LLVM IR on vectors, in which a lane is a row.

use std::collections::HashMap;
use std::fmt::Write;

use serde::Serialize;

use crate::graph::{FloatOp, Graph, IntOp, Op, Value};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Type {
    Words,
    Floats,
}

/// Statements, and their results as typed operands.
#[derive(Default, Serialize)]
pub struct Program {
    pub code: String,
    pub results: Vec<String>,
}

/// Lines are read from `%block` at `%row`; the inputs are `%input0` and so on, as floats.
pub struct Printer<'a> {
    graph: &'a Graph,
    /// Keeps these values apart from those of other graphs in the function.
    prefix: &'a str,
    /// The symbol of the codebook.
    pub grid: &'a str,
    /// Instructions to print in place of these values' own.
    pub replaced: HashMap<Value, String>,
    /// Whether the prelude has `@move_bits`.
    pub moves_bits: bool,
    code: String,
    printed: HashMap<(Value, Type), String>,
    names: usize,
}

impl Type {
    pub const fn name(self) -> &'static str {
        ["%words", "%floats"][self as usize]
    }
}

/// A float constant in every lane. LLVM spells a float as the bits of the equal double.
pub fn splat(value: f32) -> String {
    format!("splat (float 0x{:016X})", f64::from(value).to_bits())
}

impl<'a> Printer<'a> {
    pub fn new(graph: &'a Graph, prefix: &'a str) -> Self {
        Self {
            graph,
            prefix,
            grid: "",
            replaced: HashMap::new(),
            moves_bits: false,
            code: String::new(),
            printed: HashMap::new(),
            names: 0,
        }
    }

    pub fn finish(self, results: Vec<String>) -> Program {
        Program { code: self.code, results }
    }

    /// Prints what the value needs, and returns it with its type.
    pub fn typed(&mut self, value: Value, wanted: Type) -> String {
        format!("{} {}", wanted.name(), self.operand(value, wanted))
    }

    pub fn operand(&mut self, value: Value, wanted: Type) -> String {
        let op = self.graph.op(value);
        let own = match op {
            Op::Const(bits) if wanted == Type::Floats => return splat(f32::from_bits(bits)),
            Op::Const(bits) => return format!("splat (i32 {})", bits as i32),
            Op::Line(_) | Op::Shared(_) | Op::Int(..) | Op::Funnel { .. } | Op::Grid(_) => Type::Words,
            _ => Type::Floats,
        };
        if let Some(name) = self.printed.get(&(value, wanted)) {
            return name.clone();
        }
        let expression = match self.replaced.get(&value).cloned() {
            _ if own != wanted => format!("bitcast {} to {}", self.typed(value, own), wanted.name()),
            Some(instruction) => instruction,
            None => self.expression(op),
        };
        let name = self.statement(&expression);
        self.printed.insert((value, wanted), name.clone());
        name
    }

    /// Names the result of an instruction.
    pub fn statement(&mut self, expression: &str) -> String {
        self.names += 1;
        let name = format!("%{}.{}", self.prefix, self.names);
        writeln!(self.code, "  {name} = {expression}").expect("a string takes any text");
        name
    }

    /// Prints a call that returns an array of words, and returns them as typed operands.
    pub fn call_for_words(&mut self, count: usize, call: &str) -> Vec<String> {
        let all = format!("[{count} x %words] {}", self.statement(&format!("call [{count} x %words] {call}")));
        (0..count).map(|index| format!("%words {}", self.statement(&format!("extractvalue {all}, {index}")))).collect()
    }

    fn call(&mut self, function: &str, kind: Type, arguments: &[Value]) -> String {
        let arguments: Vec<_> = arguments.iter().map(|&argument| self.typed(argument, kind)).collect();
        format!("call {} @{function}({})", kind.name(), arguments.join(", "))
    }

    fn binary(&mut self, instruction: &str, kind: Type, a: Value, b: Value) -> String {
        format!("{instruction} {}, {}", self.typed(a, kind), self.operand(b, kind))
    }

    /// A shift and a mask that treat each byte alike are one product with a matrix, whose byte `7 - i` makes bit `i`.
    fn bit_matrix(&self, op: Op) -> Option<(Value, u64)> {
        let Op::Int(IntOp::And, shifted, mask) = op else { return None };
        let (Op::Int(direction, word, by), Op::Const(mask)) = (self.graph.op(shifted), self.graph.op(mask)) else {
            return None;
        };
        let rise = match (direction, self.graph.op(by)) {
            (IntOp::Shl, Op::Const(by)) => by as i32,
            (IntOp::Shr, Op::Const(by)) => -(by as i32),
            _ => return None,
        };
        let row = |bit: i32| (0..8).contains(&(bit - rise)).then(|| 1u64 << (bit - rise + 8 * (7 - bit)));
        let matrix = (0..8).filter(|bit| mask >> bit & 1 == 1).map(row).sum::<Option<u64>>()?;
        (mask == mask.rotate_left(8)).then_some((word, matrix))
    }

    fn expression(&mut self, op: Op) -> String {
        use Type::{Floats, Words};
        if let Some((word, matrix)) = self.bit_matrix(op).filter(|_| self.moves_bits) {
            return format!("call %words @move_bits({}, i64 {})", self.typed(word, Words), matrix as i64);
        }
        match op {
            Op::Const(_) => unreachable!("constants are operands"),
            Op::Input(index) => format!("bitcast %floats %input{index} to %floats"),
            Op::Line(line) => format!("call %words @line{}(ptr %block, i64 {}, i64 %row)", line.bytes, line.offset),
            Op::Shared(offset) => format!("call %words @broadcast.i32(ptr %block, i64 {offset})"),
            Op::Int(op, a, b) => {
                let instruction = match op {
                    IntOp::And => "and",
                    IntOp::Or => "or",
                    IntOp::Xor => "xor",
                    IntOp::Add => "add",
                    IntOp::Mul => "mul",
                    IntOp::Shl => "shl",
                    IntOp::Shr => "lshr",
                };
                self.binary(instruction, Words, a, b)
            }
            Op::Funnel { low, high, shift } => self.call("llvm.fshr", Words, &[high, low, shift]),
            Op::Grid(index) => format!("call %words @gather(ptr @{1}, {0})", self.typed(index, Words), self.grid),
            Op::Half(word) => {
                let narrowing = format!("trunc {} to %halves", self.typed(word, Words));
                format!("call %floats @from_half(%halves {})", self.statement(&narrowing))
            }
            Op::E4m3(code) => format!("call %floats @from_e4m3({})", self.typed(code, Words)),
            Op::ToFloat(integer) => format!("sitofp {} to %floats", self.typed(integer, Words)),
            Op::Float(FloatOp::Add, a, b) => self.binary("fadd", Floats, a, b),
            Op::Float(FloatOp::Mul, a, b) => self.binary("fmul", Floats, a, b),
            Op::Float(FloatOp::Div, a, b) => self.binary("fdiv", Floats, a, b),
            Op::Float(op, a, b) => {
                let comparison = self.binary(if op == FloatOp::Min { "fcmp olt" } else { "fcmp ogt" }, Floats, b, a);
                let condition = self.statement(&comparison);
                format!("select %mask {condition}, {}, {}", self.typed(b, Floats), self.typed(a, Floats))
            }
            Op::Fma(a, b, c) => self.call("fma", Floats, &[a, b, c]),
        }
    }
}
