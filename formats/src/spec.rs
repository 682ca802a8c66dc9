//! What kernels must know of a layer: its geometry, its math and its formats.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Format, GRANULE, Result};

/// The largest layer that is accepted.
pub mod limits {
    /// A column's number fits 16 bits.
    pub const WIDTH: usize = 65_536;
    pub const EXPERTS: usize = 4096;
    pub const TOP_K: usize = 256;
    /// Offsets within a record fit 32 bits.
    pub const RECORD_BYTES: usize = i32::MAX as usize;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerSpec {
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    /// The model's usual routes per token. A step may have another number.
    pub top_k: usize,
    pub activation: Activation,
    /// The router's weight multiplies the expert's input instead of its output.
    pub weight_on_input: bool,
    /// Present exactly when the activation is gated.
    pub gate: Option<MatrixSpec>,
    pub up: MatrixSpec,
    pub down: MatrixSpec,
}

/// The function of the gate `g` and the up projection `u` that feeds the down projection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Activation {
    /// `silu(g) * u`
    Silu,
    /// `silu(min(g, limit)) * clamp(u, -limit, limit)`
    SiluClamped { limit: f32 },
    /// `min(silu(g), limit) * clamp(u, -limit, limit)`
    SiluClampedAfter { limit: f32 },
    /// `c * sigmoid(alpha * c) * (clamp(u, -limit, limit) + 1)` with `c = min(g, limit)`
    GptOss { alpha: f32, limit: f32 },
    /// `cap(g, gate_cap) * sigmoid(g) * cap(u, up_cap)` with `cap(x, c) = c * tanh(x / c)`
    SoftCapped { gate_cap: f32, up_cap: Option<f32> },
    /// `gelu_tanh(g) * u`
    GeluTanh,
    /// `relu(g) * u`
    Relu,
    /// `relu(u)^2`, with no gate
    Relu2,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatrixSpec {
    pub format: Format,
    pub factor: Factor,
    /// An f32 per row, added after the factor.
    pub bias: bool,
    /// Each expert stores its columns in an order of its own, so that act-order groups are contiguous.
    pub permuted: bool,
}

/// An f32 that multiplies whole rows, after their sums.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Factor {
    None,
    PerMatrix,
    /// The checkpoint divides by it. The record holds its reciprocal, which kernels use like `PerMatrix`, then itself.
    Divisor,
    PerRow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Projection {
    Gate,
    Up,
    Down,
}

impl Projection {
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    pub const fn name(self) -> &'static str {
        ["gate", "up", "down"][self as usize]
    }
}

impl Activation {
    pub const fn is_gated(self) -> bool {
        !matches!(self, Self::Relu2)
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::SiluClamped { .. } => "silu_clamped",
            Self::SiluClampedAfter { .. } => "silu_clamped_after",
            Self::GptOss { .. } => "gpt_oss",
            Self::SoftCapped { .. } => "soft_capped",
            Self::GeluTanh => "gelu_tanh",
            Self::Relu => "relu",
            Self::Relu2 => "relu2",
        }
    }

    /// Where it clamps, if it does.
    pub const fn limit(self) -> Option<f32> {
        match self {
            Self::SiluClamped { limit } | Self::SiluClampedAfter { limit } | Self::GptOss { limit, .. } => Some(limit),
            _ => None,
        }
    }

    /// The same kind with another limit; unchanged if it does not clamp.
    pub const fn with_limit(self, limit: f32) -> Self {
        match self {
            Self::SiluClamped { .. } => Self::SiluClamped { limit },
            Self::SiluClampedAfter { .. } => Self::SiluClampedAfter { limit },
            Self::GptOss { alpha, .. } => Self::GptOss { alpha, limit },
            _ => self,
        }
    }

    fn validate(self) -> Result<()> {
        let parameters = match self {
            Self::GptOss { alpha, limit } => [Some(alpha), Some(limit)],
            Self::SoftCapped { gate_cap, up_cap } => [Some(gate_cap), up_cap],
            _ => [self.limit(), None],
        };
        let usable = parameters.into_iter().flatten().all(|value| value.is_finite() && value > 0.0);
        require!(usable, "the parameters of {self:?} must be finite and above zero");
        Ok(())
    }
}

impl LayerSpec {
    /// A SiLU layer of geometry (hidden, intermediate, experts, top-k) with every projection in one named format.
    pub fn uniform(format: &str, [hidden, intermediate, experts, top_k]: [usize; 4]) -> Result<Self> {
        let matrix = MatrixSpec::named(format)?;
        let (gate, up, down) = (Some(matrix.clone()), matrix.clone(), matrix);
        let activation = Activation::Silu;
        let spec = Self { hidden, intermediate, experts, top_k, activation, weight_on_input: false, gate, up, down };
        spec.validate()?;
        Ok(spec)
    }

    pub fn matrix(&self, projection: Projection) -> Option<&MatrixSpec> {
        [self.gate.as_ref(), Some(&self.up), Some(&self.down)][projection as usize]
    }

    pub fn matrices(&self) -> impl Iterator<Item = (Projection, &MatrixSpec)> {
        Projection::ALL.into_iter().filter_map(|projection| Some((projection, self.matrix(projection)?)))
    }

    /// (rows, columns) of a projection.
    pub fn shape(&self, projection: Projection) -> (usize, usize) {
        match projection {
            Projection::Down => (self.hidden, self.intermediate),
            _ => (self.intermediate, self.hidden),
        }
    }

    /// The format's name, or each projection's joined by `+` where they differ.
    pub fn format_name(&self) -> String {
        let names: Vec<_> = self.matrices().map(|(_, matrix)| matrix.format.name.as_str()).collect();
        if names.iter().all(|name| *name == names[0]) { names[0].to_owned() } else { names.join("+") }
    }

    /// Bytes of an expert's codes and scales, without padding.
    pub fn source_bytes(&self) -> usize {
        let bits: f64 = self.matrices().map(|(_, matrix)| matrix.format.bits_per_weight()).sum();
        (bits * (self.hidden * self.intermediate) as f64 / 8.0) as usize
    }

    /// Refuses a layer past the limits, or one that kernels cannot run.
    pub fn validate(&self) -> Result<()> {
        for (name, width) in [("hidden size", self.hidden), ("expert width", self.intermediate)] {
            require!((1..=limits::WIDTH).contains(&width), "the {name} is {width}; it must be 32 to {}", limits::WIDTH);
            require!(width.is_multiple_of(GRANULE), "the {name} is {width}; it must be a multiple of {GRANULE}");
        }
        let Self { experts, top_k, .. } = *self;
        require!((1..=limits::EXPERTS).contains(&experts), "{experts} experts; the limit is 1 to {}", limits::EXPERTS);
        let most = experts.min(limits::TOP_K);
        require!((1..=most).contains(&top_k), "{top_k} experts per token; the limit here is 1 to {most}");
        self.activation.validate()?;
        require!(
            self.gate.is_some() == self.activation.is_gated(),
            "the activation {} does not fit experts {} a gate matrix",
            self.activation.name(),
            if self.gate.is_some() { "with" } else { "without" }
        );
        for (projection, matrix) in self.matrices() {
            matrix.format.validate()?;
            let shared = matrix.format.fields.iter().any(|field| field.shared);
            let reordered = self.down.permuted && projection != Projection::Down;
            require!(!(shared && reordered), "an act-order down matrix cannot follow one with block scales");
        }
        let bytes = crate::RecordLayout::new(self).bytes;
        require!(bytes <= limits::RECORD_BYTES, "an expert takes {bytes} bytes; the limit is {}", limits::RECORD_BYTES);
        Ok(())
    }
}
