//! Prints graphs as CUDA C, which is HIP too. Every value is a `u32`; the casts to and from floats cost nothing.

use ftgen_formats::Activation;

use crate::graph::{self, FloatOp, Graph, IntOp, Op, Value};

/// The name of a value's bits.
pub fn word(value: Value) -> String {
    format!("v{}", value.0)
}

/// A value as a float.
pub fn float(value: Value) -> String {
    format!("as_float(v{})", value.0)
}

/// The definitions that these results need, one a line.
///
/// `leaf` gives the `u32` expression of each `Input`, `Line` and `Shared`. A codebook is an array named `grid`.
pub fn statements(graph: &Graph, results: &[Value], leaf: &dyn Fn(Op) -> String) -> Vec<String> {
    let bits = |value| match graph.op(value) {
        Op::Const(constant @ ..32) => format!("{constant}u"),
        Op::Const(constant) => format!("{constant:#x}u"),
        _ => word(value),
    };
    let real = |value| format!("as_float({})", bits(value));
    let expression = |op| match op {
        Op::Input(_) | Op::Line(_) | Op::Shared(_) => leaf(op),
        Op::Const(constant) => format!("{constant:#x}u"),
        Op::Int(op, a, b) => format!("{} {} {}", bits(a), int_operator(op), bits(b)),
        Op::Funnel { low, high, shift } => format!("funnel_right({}, {}, {})", bits(low), bits(high), bits(shift)),
        Op::Grid(index) => format!("grid[{}]", bits(index)),
        Op::Half(a) => format!("as_bits(half_to_float({}))", bits(a)),
        Op::E4m3(a) => format!("as_bits(e4m3_scale({}))", bits(a)),
        Op::ToFloat(a) => format!("as_bits(float(i32({})))", bits(a)),
        Op::Float(op, a, b) => format!("as_bits({})", float_expression(op, &real(a), &real(b))),
        Op::Fma(a, b, c) => format!("as_bits(fma_rn({}, {}, {}))", real(a), real(b), real(c)),
    };
    let named = |(value, op): &(Value, Op)| !matches!(op, Op::Const(_)) || results.contains(value);
    let needed = graph.needed(results).into_iter().filter(named);
    needed.map(|(value, op)| format!("const u32 {} = {};", word(value), expression(op))).collect()
}

/// Defines `float activate(float gate, float up)`.
pub fn activation(kind: Activation) -> String {
    let (graph, result) = graph::activation(kind);
    let input = |op| if op == Op::Input(0) { "as_bits(gate)" } else { "as_bits(up)" }.to_owned();
    let body = statements(&graph, &[result], &input).join("\n    ");
    format!("DEVICE float activate(float gate, float up) {{\n    {body}\n    return {};\n}}", float(result))
}

fn int_operator(op: IntOp) -> &'static str {
    match op {
        IntOp::And => "&",
        IntOp::Or => "|",
        IntOp::Xor => "^",
        IntOp::Add => "+",
        IntOp::Mul => "*",
        IntOp::Shl => "<<",
        IntOp::Shr => ">>",
    }
}

fn float_expression(op: FloatOp, a: &str, b: &str) -> String {
    match op {
        FloatOp::Add => format!("{a} + {b}"),
        FloatOp::Mul => format!("{a} * {b}"),
        FloatOp::Div => format!("{a} / {b}"),
        FloatOp::Min => format!("{b} < {a} ? {b} : {a}"),
        FloatOp::Max => format!("{b} > {a} ? {b} : {a}"),
    }
}
