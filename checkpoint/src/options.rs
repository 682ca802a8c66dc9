//! What a user may say about a model that its files do not.

use std::path::PathBuf;

use ftgen_formats::{Activation, MatrixSpec};

use crate::Result;
use crate::error::{error, require};

/// The names that [`ModelOptions::activation`] takes.
pub const ACTIVATIONS: [&str; 8] =
    ["silu", "silu_clamped", "silu_clamped_after", "gpt_oss", "soft_capped", "gelu_tanh", "relu", "relu2"];

/// The names that [`ModelOptions::writer`] takes.
pub const WRITERS: [&str; 4] = ["gptqmodel", "auto-round", "ollama", "llama.cpp"];

/// The activation of gpt-oss, whose parameters are also the defaults of its kind.
pub(crate) const GPT_OSS: Activation = Activation::GptOss { alpha: 1.702, limit: 7.0 };
/// So too for Inkling2.
pub(crate) const SOFT_CAPPED: Activation = Activation::SoftCapped { gate_cap: 4.0, up_cap: Some(25.0) };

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
    /// Where a clamped activation clamps. 0 drops a clamp that the model states.
    pub limit: Option<f32>,
    /// The soft caps of `soft_capped`, for the gate and for the up projection. The second may be 0, for none.
    pub caps: Option<(f32, f32)>,
    /// The router's weight multiplies each expert's input, whatever the architecture.
    pub weight_on_input: bool,
    /// For a hub id: the branch, tag or commit. The default is `main`.
    pub revision: Option<String>,
    /// The folder of a PEFT LoRA adapter, to merge into unquantized experts. `none` leaves out the one that lies in the
    /// model's folder.
    pub adapter: Option<PathBuf>,
    /// One of [`WRITERS`], for a file that two programs would have stored differently and that does not name its own.
    pub writer: Option<String>,
    /// Keys and tensors that ftgen does not know, and that do not change the routed experts. Each is the end of a name.
    pub ignore: Vec<String>,
}

/// What a model states of its activation, beside its kind.
#[derive(Default)]
pub(crate) struct Parameters {
    /// With where it is stated.
    pub limit: Option<(String, f32)>,
    pub alpha: Option<f32>,
    pub caps: Option<(f32, f32)>,
}

fn clamps(limit: f32) -> bool {
    limit != 0.0 && limit != f32::INFINITY
}

impl ModelOptions {
    pub(crate) fn ignores(&self, name: &str) -> bool {
        let pattern = crate::names::pattern_of(name);
        let ends = |whole: &str, end: &str| whole == end || whole.ends_with(&format!(".{end}"));
        self.ignore.iter().any(|end| ends(name, end) || ends(&pattern, end) || end.ends_with(&format!(".{name}")))
    }

    pub(crate) fn writer(&self) -> Result<Option<&'static str>> {
        let known = |name: &String| WRITERS.into_iter().find(|own| own.eq_ignore_ascii_case(&name.replace('_', "-")));
        let unknown = |name| error!(BadOptions, "the option `writer` is {name:?}; choose {}", WRITERS.join(", "));
        self.writer.as_ref().map(|name| known(name).ok_or_else(|| unknown(name))).transpose()
    }

    /// The user's kind of activation or else the model's. Each parameter is the user's, or else the stated one, or else
    /// the default in `own`. One that is stated is never dropped silently.
    pub(crate) fn choose_activation(&self, own: Result<Activation>, stated: &Parameters) -> Result<Activation> {
        let usual_limit = own.as_ref().ok().and_then(|own| own.limit());
        let mut activation = self.kind_of_activation(own)?;
        let name = activation.name();
        if let Activation::GptOss { alpha, .. } = &mut activation {
            *alpha = self.alpha.or(stated.alpha).unwrap_or(*alpha);
        } else {
            require!(
                self.alpha.is_none(),
                BadOptions,
                "the option `alpha` belongs to the activation gpt_oss, not to {name}"
            );
            let is_dropped = stated.alpha.is_some_and(|alpha| alpha != 1.0) && self.activation.is_none();
            require!(
                !is_dropped,
                Unsupported,
                "it states a swiglu_alpha, which {name} lacks; see the option `activation`"
            );
        }
        if let Activation::SoftCapped { gate_cap, up_cap } = &mut activation {
            if let Some((gate, up)) = self.caps.or(stated.caps) {
                (*gate_cap, *up_cap) = (gate, Some(up).filter(|&up| clamps(up)));
            }
        } else {
            require!(
                self.caps.is_none(),
                BadOptions,
                "the option `caps` belongs to the activation soft_capped, not to {name}"
            );
            let advice = "choose soft_capped with the option `activation`";
            require!(stated.caps.is_none(), Unsupported, "it states soft caps, which {name} would drop; {advice}");
        }

        let limit = self.limit.or(stated.limit.as_ref().map(|(_, limit)| *limit));
        match (activation, limit.filter(|&limit| clamps(limit)), &stated.limit) {
            (Activation::GptOss { limit: usual, .. }, ..) => {
                Ok(activation
                    .with_limit(Some(limit.unwrap_or(usual)).filter(|&limit| clamps(limit)).unwrap_or(f32::MAX)))
            }
            (Activation::SiluClamped { .. } | Activation::SiluClampedAfter { .. }, ..) => match limit.or(usual_limit) {
                Some(limit) if clamps(limit) => Ok(activation.with_limit(limit)),
                Some(_) => Ok(Activation::Silu),
                None => Err(error!(BadOptions, "a clamped activation needs the option `limit`")),
            },
            (_, None, _) => Ok(activation),
            (_, Some(limit), Some((place, _))) if self.limit.is_none() => Err(error!(
                Unsupported,
                "{place} states a clamp of {limit}, which {name} would drop. Choose silu_clamped or silu_clamped_after \
                 with the option `activation`, or set the option `limit` to 0 to drop it"
            )),
            _ => Err(error!(BadOptions, "the option `limit` belongs to a clamped activation, not to {name}")),
        }
    }

    /// A clamp's limit is yet to be set.
    fn kind_of_activation(&self, own: Result<Activation>) -> Result<Activation> {
        let Some(name) = self.activation.as_ref().map(|name| name.to_ascii_lowercase().replace('-', "_")) else {
            return own;
        };
        let kinds = [
            Activation::Silu,
            Activation::SiluClamped { limit: 0.0 },
            Activation::SiluClampedAfter { limit: 0.0 },
            GPT_OSS,
            SOFT_CAPPED,
            Activation::GeluTanh,
            Activation::Relu,
            Activation::Relu2,
        ];
        let unknown = || error!(BadOptions, "unknown activation {name:?}; choose {}", ACTIVATIONS.join(", "));
        own.into_iter().chain(kinds).find(|kind| kind.name() == name).ok_or_else(unknown)
    }

    /// Gate, up and down in the user's formats, or else in the default.
    pub(crate) fn matrices(&self, default: &str, gated: bool) -> Result<(Option<MatrixSpec>, MatrixSpec, MatrixSpec)> {
        let names = self.format.as_deref().unwrap_or(default);
        let matrices = names.split('+').map(MatrixSpec::named).collect::<Result<Vec<_>, _>>()?;
        match (&matrices[..], gated) {
            ([all], _) => Ok((gated.then(|| all.clone()), all.clone(), all.clone())),
            ([up, down], false) => Ok((None, up.clone(), down.clone())),
            ([gate, up, down], true) => Ok((Some(gate.clone()), up.clone(), down.clone())),
            _ => Err(error!(
                BadOptions,
                "the option `format` takes one name, or {}up+down",
                if gated { "gate+" } else { "" }
            )),
        }
    }
}
