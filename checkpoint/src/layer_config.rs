//! What an engine says of a layer before it hands its tensors over.

use serde::{Deserialize, Serialize};

use crate::family::Arrangement;
use crate::intake::Declaration;
use crate::options::Parameters;
use crate::plan::{Expectation, Outline};
use crate::{ModelOptions, Result};

/// A layer's geometry and math. Make one with [`LayerConfig::new`], then set what differs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LayerConfig {
    /// The width of the layer's input and output.
    pub hidden: usize,
    /// The width inside an expert.
    pub intermediate: usize,
    /// How many experts the router chooses from.
    pub experts: usize,
    /// The usual routes per token.
    pub top_k: usize,
    /// `silu`, `silu_clamped`, `silu_clamped_after`, `gpt_oss`, `soft_capped`, `gelu_tanh`, `relu` or `relu2`.
    pub activation: String,
    /// The slope of the `gpt_oss` gate.
    pub alpha: Option<f32>,
    /// Where a clamped activation clamps.
    pub limit: Option<f32>,
    /// The soft caps of `soft_capped`, for the gate and for the up projection. The second may be 0, for none.
    pub caps: Option<(f32, f32)>,
    /// The router's weight multiplies each expert's input instead of its output.
    #[serde(default)]
    pub weight_on_input: bool,
    /// A `quantization_config` as in `config.json`. GPTQ and AWQ need it; other formats follow from the tensors.
    pub quantization: Option<serde_json::Value>,
    /// Stacked matrices are `[inputs, outputs]`. Their shapes overrule this, unless they are square.
    #[serde(default)]
    pub transposed: bool,
    /// A merged matrix alternates gate and up rows, instead of having the gate's first.
    #[serde(default)]
    pub interleaved: bool,
}

impl LayerConfig {
    /// A layer with the activation `silu`.
    pub fn new(hidden: usize, intermediate: usize, experts: usize, top_k: usize) -> Self {
        Self {
            hidden,
            intermediate,
            experts,
            top_k,
            activation: "silu".into(),
            alpha: None,
            limit: None,
            caps: None,
            weight_on_input: false,
            quantization: None,
            transposed: false,
            interleaved: false,
        }
    }

    /// Says why ftgen cannot run such a layer in this format, such as `nvfp4` or `q4_k+q4_k+q6_k`. It reads and compiles
    /// nothing.
    pub fn supports(&self, format: &str) -> ftgen_core::Result<()> {
        let outline = self.declaration()?.outline;
        let options = ModelOptions { format: Some(format.to_ascii_lowercase()), ..ModelOptions::default() };
        Ok(outline.spec(options.matrices(format, outline.activation.is_gated())?).validate()?)
    }

    pub(crate) fn declaration(&self) -> Result<Declaration> {
        let Self {
            hidden,
            intermediate,
            experts,
            top_k,
            alpha,
            limit,
            caps,
            weight_on_input,
            transposed,
            interleaved,
            ..
        } = *self;
        let options =
            ModelOptions { activation: Some(self.activation.clone()), alpha, limit, caps, ..ModelOptions::default() };
        let outline = Outline {
            hidden,
            intermediate: Some(intermediate),
            experts: Some(experts),
            top_k,
            activation: options.choose_activation(Ok(ftgen_formats::Activation::Silu), &Parameters::default())?,
            weight_on_input,
            expectation: Expectation::Experts,
        };
        outline.geometry()?;
        // Every name contains the empty one.
        let arrangement = Arrangement { transposed: transposed.then_some(""), interleaved: interleaved.then_some("") };
        Ok(Declaration { outline, arrangement })
    }
}
