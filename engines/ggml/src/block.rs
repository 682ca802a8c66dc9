//! Reads an expert block from a split of llama.cpp's graph. It accepts exactly this, in which `[ ]` is optional:
//!
//! ```text
//! product(w, in) = MUL_MAT_ID(w, in, ids) [* scale[ids]] [+ bias[ids]]
//!                  or, to stay within f16, MUL_MAT_ID(w, in / e, ids) [* scale[ids]] * e [+ bias[ids]]
//! inner          = activation(product(gate, x), product(up, x))      or of two views of one merged product
//! rows           = product(down, inner) [* weights]
//! y              = rows[0] + rows[1] + ...
//! ```

use ftgen_formats::Activation;

use crate::buffers::is_expert_tensor;
use crate::ggml::Node;

/// A matrix of each expert, with what is applied to its results.
#[derive(Clone, Copy)]
pub struct Product {
    pub weights: Node,
    pub scale: Option<Node>,
    pub bias: Option<Node>,
    input: Node,
    ids: Node,
}

pub struct Block {
    /// Each under its role in a GGUF file's names. The last is `down`.
    pub products: Vec<(&'static str, Product)>,
    pub activation: Activation,
    /// `[hidden, 1, tokens]`, or with a row for each route of which only the first counts.
    pub x: Node,
    /// `[routes, tokens]`
    pub ids: Node,
    /// `[1, routes, tokens]`; absent where `x` has been weighted already.
    pub weights: Option<Node>,
    /// `[hidden, tokens]`
    pub y: Node,
    /// The routes that are summed. A warm-up routes to every expert, and sums the usual number.
    pub top_k: usize,
}

/// The rows that a node sums, and how many of each token's, if it sums the first ones in order.
pub fn summed(node: Node) -> Option<(Node, usize)> {
    let route = |view: Node| {
        let rows = view.operand("VIEW", 0)?;
        let [hidden, _, tokens, _] = rows.shape;
        let fits = view.shape == [hidden, tokens, 1, 1] && view.strides[1] == rows.strides[2];
        fits.then(|| (rows, view.view_offset.wrapping_sub(rows.view_offset)))
    };
    let (mut first, mut later) = (node.operand("CONT", 0).unwrap_or(node), Vec::new());
    while let Some(before) = first.operand("ADD", 0) {
        later.push(route(first.sources[1]?)?);
        first = before;
    }
    let (rows, offset) = route(first)?;
    let in_order =
        later.iter().rev().enumerate().all(|(number, &route)| route == (rows, (number + 1) * rows.strides[1]));
    (first != node && offset == 0 && in_order && later.len() < rows.shape[1]).then_some((rows, later.len() + 1))
}

/// The tensor of each expert's scale, if the node repeats it for each token.
pub fn repeated_scale(node: Node) -> Option<Node> {
    let reshaped = node.operand("REPEAT", 0)?;
    reshaped
        .operand("RESHAPE", 0)
        .filter(|scale| is_expert_tensor(scale) && reshaped.shape == [1, scale.shape[0], 1, 1])
}

/// Walks from a block's end to its inputs, and lists the nodes on the way.
struct Reader {
    passed: Vec<Node>,
}

impl Reader {
    /// Passes a node that has this operator, and returns its first source.
    fn pass(&mut self, node: Node, operator: &str) -> Option<Node> {
        let source = node.operand(operator, 0)?;
        self.passed.push(node);
        Some(source)
    }

    fn product(&mut self, mut node: Node) -> Option<Product> {
        let (mut bias, mut scale, mut selectors) = (None, None, Vec::new());
        if let Some(before) = self.pass(node, "ADD_ID") {
            bias = Some(node.sources[1].filter(|bias| is_expert_tensor(bias))?);
            selectors.push(node.sources[2]?);
            node = before;
        }
        let divisor = node.operand("MUL", 1).filter(|factor| factor.operator() == "EXP");
        if divisor.is_some() {
            node = self.pass(node, "MUL")?;
        }
        if let Some(before) = self.pass(node, "MUL") {
            let chosen = node.sources[1]?;
            let repeated = self.pass(chosen, "GET_ROWS")?;
            scale = Some(repeated_scale(repeated)?);
            self.passed.push(repeated);
            selectors.push(chosen.sources[1]?);
            node = before;
        }
        let weights = self.pass(node, "MUL_MAT_ID").filter(|weights| is_expert_tensor(weights))?;
        let (mut input, ids) = (node.sources[1]?, node.sources[2]?);
        if let Some(divisor) = divisor {
            input = self.undivided(input, divisor)?;
        }
        selectors.iter().all(|selector| *selector == ids).then_some(Product { weights, scale, bias, input, ids })
    }

    /// The rows that `quotient` divides, each by a power of two that brings its largest value within f16. A product is
    /// linear and our kernels have the range, so the division and the multiplication after the product cancel.
    fn undivided(&mut self, quotient: Node, divisor: Node) -> Option<Node> {
        let rows = self.pass(quotient, "DIV").filter(|_| quotient.sources[1] == Some(divisor))?;
        let exponent = self.pass(divisor, "EXP")?;
        let (clamp, slope) = self.scaled(exponent)?;
        let chain = ["CLAMP", "CEIL", "SCALE", "LOG", "SCALE", "POOL_1D", "ABS"];
        let source = chain.into_iter().try_fold(clamp, |node, operator| self.pass(node, operator))?;
        let is_finite = [0, 1].into_iter().all(|bound| (slope * clamp.float_parameter(bound)).abs().exp().is_finite());
        (source == rows && is_finite && divisor.shape == [1, rows.shape[1], rows.shape[2], 1]).then_some(rows)
    }

    /// What a node multiplies by a constant, and that constant.
    fn scaled(&mut self, node: Node) -> Option<(Node, f32)> {
        let source = self.pass(node, "SCALE").filter(|_| node.float_parameter(1) == 0.0)?;
        Some((source, node.float_parameter(0)))
    }

    /// The `value` and `cap` of `cap * tanh(value / cap)`.
    fn capped(&mut self, node: Node) -> Option<(Node, f32)> {
        let (tanh, cap) = self.scaled(node)?;
        let ratio = self.pass(tanh, "TANH")?;
        let (value, inverse) = self.scaled(ratio)?;
        (inverse == 1.0 / cap).then_some((value, cap))
    }

    /// A capped gate times its sigmoid, times an up product that may be capped too.
    fn soft_capped(&mut self, node: Node) -> Option<(Option<Node>, Node, Activation)> {
        let (gated, mut up, mut up_cap) = (self.pass(node, "MUL")?, node.sources[1]?, None);
        let (capped, sigmoid) = (self.pass(gated, "MUL")?, gated.sources[1]?);
        let (gate, gate_cap) = self.capped(capped)?;
        if up.operator() == "SCALE" {
            (up, up_cap) = self.capped(up).map(|(up, cap)| (up, Some(cap)))?;
        }
        (self.pass(sigmoid, "SIGMOID")? == gate).then_some((
            Some(gate),
            up,
            Activation::SoftCapped { gate_cap, up_cap },
        ))
    }

    /// The gate's node, the up product's, and their function.
    fn activation(&mut self, node: Node) -> Option<(Option<Node>, Node, Activation)> {
        let (alpha, limit) = (node.float_parameter(2), node.float_parameter(3));
        let gated = match node.operator() {
            "SWIGLU" => Activation::Silu,
            "GEGLU" => Activation::GeluTanh,
            "REGLU" => Activation::Relu,
            "SWIGLU_OAI" => Activation::GptOss { alpha, limit },
            "SWIGLU_CLAMP" => Activation::SiluClamped { limit },
            "SQR" => {
                let rectified = self.pass(node, "SQR")?;
                return Some((None, self.pass(rectified, "RELU")?, Activation::Relu2));
            }
            "MUL" if node.sources[0]?.operator() == "MUL" => return self.soft_capped(node),
            _ => return self.clamped(node),
        };
        self.passed.push(node);
        let swapped = node.parameters[1] != 0;
        (!swapped).then_some((Some(node.sources[0]?), node.sources[1]?, gated))
    }

    /// SiLU with a clamp before or after it, times a clamped up product.
    fn clamped(&mut self, node: Node) -> Option<(Option<Node>, Node, Activation)> {
        let bounds = |clamp: Node| (clamp.float_parameter(0), clamp.float_parameter(1));
        let (gated, clamped_up) = (self.pass(node, "MUL")?, node.sources[1]?);
        let (up, (low, limit)) = (self.pass(clamped_up, "CLAMP")?, bounds(clamped_up));
        let (gate, clamp, activation) = match self.pass(gated, "SILU") {
            Some(clamp) => (self.pass(clamp, "CLAMP")?, clamp, Activation::SiluClamped { limit }),
            None => {
                let silu = self.pass(gated, "CLAMP")?;
                (self.pass(silu, "SILU")?, gated, Activation::SiluClampedAfter { limit })
            }
        };
        (low == -limit && bounds(clamp) == (f32::NEG_INFINITY, limit)).then_some((Some(gate), up, activation))
    }

    fn first_products(&mut self, gate: Option<Node>, up: Node) -> Option<Vec<(&'static str, Product)>> {
        let Some(gate) = gate else { return Some(vec![("up", self.product(up)?)]) };
        let Some(merged) = gate.operand("VIEW", 0) else {
            return Some(vec![("gate", self.product(gate)?), ("up", self.product(up)?)]);
        };
        let [width, routes, tokens, _] = merged.shape;
        let is_half = |view: Node, half: usize| {
            view.operand("VIEW", 0) == Some(merged)
                && view.shape == [width / 2, routes, tokens, 1]
                && view.strides[..3] == merged.strides[..3]
                && view.view_offset == merged.view_offset + half * width / 2 * merged.strides[0]
        };
        (is_half(gate, 0) && is_half(up, 1)).then_some(vec![("gate_up", self.product(merged)?)])
    }
}

impl Block {
    /// `None` unless the nodes are one whole block and nothing else.
    pub fn read(nodes: &[Node]) -> Option<Self> {
        let computed = || nodes.iter().copied().filter(|node| !node.is_view());
        let y = computed().next_back()?;
        let (rows, top_k) = summed(y)?;
        let mut reader = Reader { passed: Vec::new() };
        let mut sum = y;
        while let Some(before) = reader.pass(sum, "ADD").or_else(|| reader.pass(sum, "CONT")) {
            sum = before;
        }

        let is_scale = |factor: Node| factor.operand("GET_ROWS", 0).and_then(repeated_scale).is_some();
        let weights = rows.operand("MUL", 1).filter(|factor| !is_scale(factor));
        let down = if weights.is_some() { reader.pass(rows, "MUL")? } else { rows };
        let down = reader.product(down)?;
        let (gate, up, activation) = reader.activation(down.input)?;
        let mut products = reader.first_products(gate, up)?;
        let (x, ids) = (products[0].1.input, down.ids);
        let same_inputs = products.iter().all(|(_, product)| product.input == x && product.ids == ids);
        products.push(("down", down));

        // Only `y` is written. A view of the rows that this sum leaves over belongs to a sum that goes on.
        let whole = computed().count() == reader.passed.len() && computed().all(|node| reader.passed.contains(&node));
        let views = nodes.iter().filter(|node| node.operand("VIEW", 0) == Some(rows)).count();
        let private = views == top_k && reader.passed.iter().all(|node| *node == y || !node.is_output());
        let block = Self { products, activation, x, ids, weights, y, top_k };
        (same_inputs && whole && private && block.has_plain_arrays()).then_some(block)
    }

    fn has_plain_arrays(&self) -> bool {
        let Self { x, ids, weights, y, top_k, .. } = *self;
        let ([hidden, tokens, ..], routes) = (y.shape, ids.shape[0]);
        let floats = |node: Node| node.kind() == "f32" && node.is_contiguous();
        floats(y)
            && floats(x)
            && (x.shape == [hidden, 1, tokens, 1] || (top_k == 1 && x.shape == [hidden, routes, tokens, 1]))
            && ids.kind() == "i32"
            && ids.shape == [routes, tokens, 1, 1]
            && ids.strides[0] == 4
            && weights.is_none_or(|weights| floats(weights) && weights.shape == [1, routes, tokens, 1])
    }

    pub fn tokens(&self) -> usize {
        self.y.shape[1]
    }

    pub fn down(&self) -> Node {
        self.products[self.products.len() - 1].1.weights
    }
}
