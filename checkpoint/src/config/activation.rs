//! The keys that bear on the activation. Each is used, known to be harmless, or refused.

use ftgen_formats::Activation;
use serde_json::Value;

use super::Config;
use crate::error::{error, require};
use crate::options::{Parameters, SOFT_CAPPED};
use crate::{ModelOptions, Result, json};

const NAME: &[&str] = &["mlp_hidden_act", "hidden_activation", "hidden_act"];
const LIMIT: &[&str] = &["expert_swiglu_limit_list", "swiglu_limits", "swiglu_limit", "swiglu_clamp_exp"];
const ALPHA: &[&str] = &["swiglu_alpha"];
const GATE_CAP: &[&str] = &["activation_situ_beta", "mlp_gate_softcap", "activation.situ_beta"];
const UP_CAP: &[&str] = &["activation_situ_linear_beta", "mlp_up_softcap", "activation.situ_linear_beta"];

/// A key with one of these words may change what an expert computes.
const TELLING_WORDS: &[&str] =
    &["act", "activation", "swiglu", "geglu", "glu", "situ", "clamp", "softcap", "softcapping"];
/// Unless it has one of these too, which name other parts of the model, or ways to compute the same.
const HARMLESS_WORDS: &[&str] = &[
    "attn",
    "attention",
    "qkv",
    "kqv",
    "kda",
    "mamba",
    "ssm",
    "conv",
    "logit",
    "logits",
    "router",
    "scoring",
    "score",
    "share",
    "shared",
    "shexp",
    "dense",
    "mtp",
    "vision",
    "audio",
    "projector",
    "indexer",
    "dropout",
    "checkpointing",
    "fuse",
    "fused",
    "use",
];
/// ERNIE's router.
const HARMLESS_KEYS: &[&str] = &["moe_gate_act"];

impl Config {
    pub fn refuse_unknown_activation_keys(&self, options: &ModelOptions) -> Result<()> {
        let has = |key: &str, words: &[&str]| key.split(['_', '.']).any(|word| words.contains(&word));
        for (key, value) in self.scopes[0].iter().filter(|(key, value)| has(key, TELLING_WORDS) && json::is_set(value))
        {
            let is_known =
                [NAME, LIMIT, ALPHA, GATE_CAP, UP_CAP, HARMLESS_KEYS].iter().any(|keys| keys.contains(&key.as_str()));
            require!(
                is_known || has(key, HARMLESS_WORDS) || options.ignores(key),
                Unsupported,
                "{} is {}, which may change the experts' activation in a way that ftgen does not know. If it does not, \
                 name it in the option `ignore`",
                self.place_of(key),
                json::brief(value)
            );
        }
        Ok(())
    }

    pub(super) fn activation(&self, layer: usize, options: &ModelOptions) -> Result<Activation> {
        let own = self.own_activation().map(|own| match own.limit() {
            // llama.cpp clamps only what a GGUF file asks it to.
            Some(_) if self.is_gguf && !self.family().always_clamps => own.with_limit(0.0),
            _ => own,
        });
        let mut limits = Vec::new();
        for key in LIMIT.iter().filter(|key| !options.ignores(key)) {
            limits.extend(self.number_in(layer, &[key])?.map(|limit| (key, limit)));
        }
        if let [(first, one), .., (second, other)] = limits[..] {
            let agree = one == other || options.limit.is_some();
            require!(
                agree,
                Malformed,
                "{first} is {one} for layer {layer}, but {second} is {other}; name the wrong one in the option `ignore`"
            );
        }
        let stated = Parameters {
            limit: limits.first().map(|&(key, limit)| (self.place_of(key), limit)),
            alpha: self.number_in(layer, ALPHA)?.filter(|_| !options.ignores(ALPHA[0])),
            caps: self.caps(layer, options)?,
        };
        options.choose_activation(own, &stated)
    }

    fn caps(&self, layer: usize, options: &ModelOptions) -> Result<Option<(f32, f32)>> {
        let cap = |keys: &[&str]| {
            self.number_in(layer, keys).map(|cap| cap.filter(|_| !keys.iter().any(|key| options.ignores(key))))
        };
        match (cap(GATE_CAP)?.filter(|&cap| cap != 0.0), cap(UP_CAP)?.unwrap_or(0.0)) {
            (None, up) if up != 0.0 => {
                Err(error!(Unsupported, "it caps the up projection but not the gate, which ftgen lacks"))
            }
            (gate, up) => Ok(gate.map(|gate| (gate, up))),
        }
    }

    /// The family's, or the one that the configuration names.
    fn own_activation(&self) -> Result<Activation> {
        let own = self.family().activation(&self.architecture)?;
        // The families with parameters compute their gates inline, whatever the key says.
        if own.limit().is_some() || matches!(own, Activation::SoftCapped { .. }) {
            return Ok(own);
        }
        match (self.parsed(NAME, "a name", Value::as_str)?, own.is_gated()) {
            (None, _) => Ok(own),
            (Some("silu" | "swish"), true) => Ok(Activation::Silu),
            (Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast"), true) => Ok(Activation::GeluTanh),
            (Some("relu"), true) => Ok(Activation::Relu),
            (Some("relu2"), false) => Ok(Activation::Relu2),
            (Some("situ"), true) => Ok(SOFT_CAPPED),
            (Some(name), _) => {
                Err(error!(Unsupported, "ftgen lacks the activation {name:?}; see the option `activation`"))
            }
        }
    }
}
