//! What a user may say about a model that its files do not.

use ftgen_formats::{Activation, MatrixSpec};

use crate::Result;
use crate::error::{error, require};

/// The names that [`ModelOptions::activation`] takes.
pub const ACTIVATIONS: [&str; 7] =
    ["silu", "silu_clamped", "silu_clamped_after", "gpt_oss", "gelu_tanh", "relu", "relu2"];

/// The activation of gpt-oss, whose parameters are also the defaults of its kind.
pub(crate) const GPT_OSS: Activation = Activation::GptOss { alpha: 1.702, limit: 7.0 };

/// What a model's files do not say. Start from `ModelOptions::default()` and set what you need.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// For a model without weights: a format's name, or one per projection as in `q4_k+q4_k+q6_k`.
    pub format: Option<String>,
    /// One of [`ACTIVATIONS`], in place of the architecture's own. An unknown architecture needs it.
    pub activation: Option<String>,
    /// The slope of the `gpt_oss` gate.
    pub alpha: Option<f32>,
    /// Where a clamped activation clamps.
    pub limit: Option<f32>,
    /// The router's weight multiplies each expert's input, whatever the architecture.
    pub weight_on_input: bool,
    /// For a hub id: the branch, tag or commit. The default is `main`.
    pub revision: Option<String>,
}

impl ModelOptions {
    /// The user's activation or else the model's, with the user's parameters.
    pub(crate) fn choose_activation(&self, own: Result<Activation>) -> Result<Activation> {
        let limit = || {
            let own_limit = own.as_ref().ok().and_then(|own| own.limit());
            self.limit.or(own_limit).ok_or_else(|| error!(BadOptions, "a clamped activation needs --limit"))
        };
        let name = self.activation.as_ref().map(|name| name.to_ascii_lowercase().replace('-', "_"));
        let mut activation = match name.as_deref() {
            None => own?,
            Some("silu") => Activation::Silu,
            Some("silu_clamped") => Activation::SiluClamped { limit: limit()? },
            Some("silu_clamped_after") => Activation::SiluClampedAfter { limit: limit()? },
            Some("gpt_oss") => own.ok().filter(|own| own.name() == GPT_OSS.name()).unwrap_or(GPT_OSS),
            Some("gelu_tanh") => Activation::GeluTanh,
            Some("relu") => Activation::Relu,
            Some("relu2") => Activation::Relu2,
            Some(name) => {
                return Err(error!(BadOptions, "unknown activation {name:?}; choose {}", ACTIVATIONS.join(", ")));
            }
        };
        let name = activation.name();
        if let Activation::GptOss { alpha, .. } = &mut activation {
            *alpha = self.alpha.unwrap_or(*alpha);
        } else {
            require!(self.alpha.is_none(), BadOptions, "--alpha belongs to the activation gpt_oss, not to {name}");
        }
        let Some(limit) = self.limit else { return Ok(activation) };
        require!(activation.limit().is_some(), BadOptions, "--limit belongs to a clamped activation, not to {name}");
        Ok(activation.with_limit(limit))
    }

    /// Gate, up and down in the user's formats, or else in the default.
    pub(crate) fn matrices(&self, default: &str, gated: bool) -> Result<(Option<MatrixSpec>, MatrixSpec, MatrixSpec)> {
        let names = self.format.as_deref().unwrap_or(default);
        let matrices = names.split('+').map(MatrixSpec::named).collect::<Result<Vec<_>, _>>()?;
        match (&matrices[..], gated) {
            ([all], _) => Ok((gated.then(|| all.clone()), all.clone(), all.clone())),
            ([up, down], false) => Ok((None, up.clone(), down.clone())),
            ([gate, up, down], true) => Ok((Some(gate.clone()), up.clone(), down.clone())),
            _ => Err(error!(BadOptions, "--format takes one name, or {}up+down", if gated { "gate+" } else { "" })),
        }
    }
}
