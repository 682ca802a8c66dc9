//! The activations. They use IEEE operations alone, so every processor gives the same bits.

use ftgen_formats::Activation;

use super::FloatOp::{Add, Div, Max, Min, Mul};
use super::{Graph, IntOp, Op, Value};

/// The program from `Input(0)`, the gate, and `Input(1)`, the up projection, to its result.
pub fn activation(kind: Activation) -> (Graph, Value) {
    activation_with(kind, &mut Graph::over_one_plus_exp)
}

/// The same, with the caller's way to compute `value / (1 + e^exponent)`.
pub fn activation_with(
    kind: Activation,
    quotient: &mut dyn FnMut(&mut Graph, Value, Value) -> Value,
) -> (Graph, Value) {
    let mut graph = Graph::default();
    // value * sigmoid(alpha * value)
    let mut swish = |graph: &mut Graph, value, alpha: f32| {
        let exponent = graph.float_by(Mul, value, -alpha);
        quotient(graph, value, exponent)
    };
    let (gate, up) = (graph.push(Op::Input(0)), graph.push(Op::Input(1)));
    let (left, right) = match kind {
        Activation::Silu => (swish(&mut graph, gate, 1.0), up),
        Activation::SiluClamped { limit } => {
            let gate = graph.float_by(Min, gate, limit);
            (swish(&mut graph, gate, 1.0), graph.clamp(up, limit))
        }
        Activation::SiluClampedAfter { limit } => {
            let gated = swish(&mut graph, gate, 1.0);
            (graph.float_by(Min, gated, limit), graph.clamp(up, limit))
        }
        Activation::GptOss { alpha, limit } => {
            let (gate, up) = (graph.float_by(Min, gate, limit), graph.clamp(up, limit));
            (swish(&mut graph, gate, alpha), graph.float_by(Add, up, 1.0))
        }
        Activation::SoftCapped { gate_cap, up_cap } => {
            let (capped, exponent) = (graph.soft_cap(gate, gate_cap), graph.float_by(Mul, gate, -1.0));
            (quotient(&mut graph, capped, exponent), up_cap.map_or(up, |cap| graph.soft_cap(up, cap)))
        }
        Activation::GeluTanh => {
            // (1 + tanh z) / 2 is the sigmoid of 2z.
            let slope = -2.0 * std::f32::consts::FRAC_2_PI.sqrt();
            let (square, cubic, linear) =
                (graph.float(Mul, gate, gate), graph.real(0.044715 * slope), graph.real(slope));
            let factor = graph.fma(square, cubic, linear);
            let exponent = graph.float(Mul, gate, factor);
            (quotient(&mut graph, gate, exponent), up)
        }
        Activation::Relu => (graph.float_by(Max, gate, 0.0), up),
        Activation::Relu2 => {
            let positive = graph.float_by(Max, up, 0.0);
            (positive, positive)
        }
    };
    let result = graph.float(Mul, left, right);
    (graph, result)
}

impl Graph {
    fn clamp(&mut self, value: Value, limit: f32) -> Value {
        let below = self.float_by(Min, value, limit);
        self.float_by(Max, below, -limit)
    }

    /// `cap * tanh(value / cap)`, by the Padé approximant of degrees 9 and 8. It is good to 7e-6 up to where it reaches 1,
    /// and unlike a difference of exponentials it keeps small values exact.
    fn soft_cap(&mut self, value: Value, cap: f32) -> Value {
        const REACHES_ONE: f32 = 6.297;
        const COMMON: f32 = 34_459_425.0;
        let value = self.clamp(value, REACHES_ONE * cap);
        let ratio = self.float_by(Mul, value, cap.recip());
        let square = self.float(Mul, ratio, ratio);
        let mut polynomial = |coefficients: [f32; 5]| {
            let terms = coefficients.map(|coefficient| self.real(coefficient / COMMON));
            terms.into_iter().reduce(|sum, term| self.fma(sum, square, term)).expect("five terms")
        };
        let above = polynomial([1.0, 990.0, 135_135.0, 4_729_725.0, COMMON]);
        let below = polynomial([45.0, 13_860.0, 945_945.0, 16_216_200.0, COMMON]);
        let factor = self.float(Div, above, below);
        self.float(Mul, value, factor)
    }

    fn over_one_plus_exp(&mut self, value: Value, exponent: Value) -> Value {
        let power = self.exp(exponent);
        let divisor = self.float_by(Add, power, 1.0);
        self.float(Div, value, divisor)
    }

    /// `2^n * e^r` with `|r| <= ln 2 / 2`, where a Taylor series of degree 6 is good to 2e-7.
    fn exp(&mut self, exponent: Value) -> Value {
        // Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits.
        const ROUND: f32 = 12_582_912.0;
        // Past e^44 a sigmoid is 0 or 1 to any purpose; stopping there keeps slow subnormals out of the quotient.
        let exponent = self.clamp(exponent, 44.0);
        let (log2_e, round) = (self.real(std::f32::consts::LOG2_E), self.real(ROUND));
        let biased = self.fma(exponent, log2_e, round);
        let (whole, minus_ln_2) = (self.float_by(Add, biased, -ROUND), self.real(-std::f32::consts::LN_2));
        let rest = self.fma(whole, minus_ln_2, exponent);
        let mut series = self.real(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            let coefficient = self.real(1.0 / factorial);
            series = self.fma(series, rest, coefficient);
        }
        let scaling = self.int_by(IntOp::Shl, biased, 23);
        self.int(IntOp::Add, series, scaling)
    }
}
