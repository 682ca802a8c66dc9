//! What a `config.json` says of the routed experts.

use ftgen_formats::Activation;
use serde_json::Value;

use crate::error::{error, require};
use crate::family::{self, Family, UNKNOWN};
use crate::json::{self, Object};
use crate::model::{MAX_LAYERS, no_experts};
use crate::plan::{Expectation, Outline};
use crate::{CheckpointError, ModelOptions, Result};

// Where several keys of a list are present, the first counts.
const HIDDEN: &[&str] = &["moe_latent_size", "hidden_size"];
const INTERMEDIATE: &[&str] = &["moe_intermediate_size", "intermediate_size"];
const EXPERTS: &[&str] = &["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"];
const TOP_K: &[&str] = &["num_experts_per_tok", "top_k_experts", "moe_k", "moe_top_k", "experts_per_token"];
const ACTIVATION: &[&str] = &["mlp_hidden_act", "hidden_activation", "hidden_act"];
const DENSE_LAYERS: &[&str] = &["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"];
const LAYER_STEP: &[&str] = &["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"];

pub(crate) struct Config {
    top: Object,
    pub architecture: String,
    pub family: Option<&'static Family>,
}

impl Config {
    pub fn new(top: Object) -> Result<Self> {
        let nested = top.get("text_config").and_then(|text| text.get("model_type"));
        let names: Vec<_> = [top.get("model_type"), nested].into_iter().filter_map(|name| name?.as_str()).collect();
        let architecture = names.first().ok_or_else(|| error!(Malformed, "config.json has no model_type"))?.to_string();
        let family = names.iter().find_map(|name| Family::of_model_type(name));
        Ok(Self { top, architecture, family })
    }

    /// The language model's value; a multimodal model nests it. Null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let nested = self.top.get("text_config").and_then(|text| text.get(key));
        [nested, self.top.get(key)].into_iter().flatten().find(|value| !value.is_null())
    }

    pub fn quantization(&self) -> Option<&Value> {
        self.get("quantization_config").or(self.get("compression_config"))
    }

    fn parsed<'a, T>(&'a self, keys: &[&str], what: &str, parse: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some((key, value)) = keys.iter().find_map(|key| Some((key, self.get(key)?))) else { return Ok(None) };
        let wrong = || error!(Malformed, "{key} in config.json is {:.60}, not {what}", value.to_string());
        parse(value).map(Some).ok_or_else(wrong)
    }

    fn count(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.parsed(keys, "a count", json::count)
    }

    fn required(&self, keys: &[&str]) -> Result<usize> {
        self.count(keys)?.ok_or_else(|| error!(Malformed, "config.json has no {}", keys.join(" or ")))
    }

    fn number(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.parsed(&[key], "a number", json::number)?.map(|number| number as f32))
    }

    fn layer_list(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.parsed(&[key], "a list of layers", |value| value.as_array()?.iter().map(json::count).collect())
    }

    /// Whether each layer has experts, where the configuration has an entry per layer.
    fn marked_layers(&self) -> Option<Vec<bool>> {
        if let Some(pattern) = self.get("hybrid_override_pattern").and_then(Value::as_str) {
            return Some(pattern.chars().map(|kind| kind == 'E').collect());
        }
        let marks = |key: &str, mark: fn(&Value) -> bool| Some(self.get(key)?.as_array()?.iter().map(mark).collect());
        marks("mlp_layer_types", |kind| kind != "dense")
            .or_else(|| marks("moe_layer_freq", |flag| json::count(flag) != Some(0)))
            // Hybrid models whose every layer has experts use this key too, for their attention.
            .or_else(|| marks("layers_block_type", |kind| kind == "moe").filter(|marks: &Vec<_>| marks.contains(&true)))
    }

    /// Whether each layer of the main stack has experts.
    fn expert_layers(&self) -> Result<Vec<bool>> {
        let marks = self.marked_layers();
        let layers = match &marks {
            Some(marks) => self.count(&["num_hidden_layers"])?.unwrap_or(marks.len()),
            None => self.required(&["num_hidden_layers"])?,
        };
        require!(layers <= MAX_LAYERS, Unsupported, "{layers} layers; the limit is {MAX_LAYERS}");
        if let Some(marks) = marks {
            require!(marks.len() >= layers, Malformed, "config.json gives the kinds of too few of its {layers} layers");
            return Ok(marks[..layers].to_vec());
        }
        if let Some(listed) = self.layer_list("moe_layers")? {
            return Ok((0..layers).map(|layer| listed.contains(&layer)).collect());
        }
        let first = self.count(DENSE_LAYERS)?.unwrap_or(self.family.unwrap_or(&UNKNOWN).dense_layers);
        let last = self.get("moe_layer_end_index").and_then(json::count).unwrap_or(layers);
        let (step, period) = (self.count(LAYER_STEP)?.unwrap_or(1), self.count(&["moe_layer_freq"])?.unwrap_or(1));
        let dense = self.layer_list("mlp_only_layers")?.unwrap_or_default();
        let in_step = |layer: usize| (layer + 1).is_multiple_of(step) && layer.is_multiple_of(period);
        Ok((0..layers)
            .map(|layer| (first..=last).contains(&layer) && in_step(layer) && !dense.contains(&layer))
            .collect())
    }

    fn activation(&self) -> Result<Activation> {
        let mut activation = self.family.unwrap_or(&UNKNOWN).activation(&self.architecture)?;
        // The clamping families compute their gates inline, whatever the key says.
        if let Some(name) = self.parsed(ACTIVATION, "a name", Value::as_str)?.filter(|_| activation.limit().is_none()) {
            activation = match (name, activation.is_gated()) {
                ("silu" | "swish", true) => Activation::Silu,
                ("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast", true) => Activation::GeluTanh,
                ("relu", true) => Activation::Relu,
                ("relu2", false) => Activation::Relu2,
                _ => return Err(error!(Unsupported, "ftgen lacks the activation {name:?}; see --activation")),
            };
        }
        if let Activation::GptOss { alpha, .. } = &mut activation {
            *alpha = self.number("swiglu_alpha")?.unwrap_or(*alpha);
        }
        self.number("swiglu_limit")?.map_or(Ok(activation), |limit| family::with_stated_limit(activation, limit))
    }

    fn why_no_experts(&self) -> CheckpointError {
        let mentions_experts = Value::from(self.top.clone()).to_string().contains("experts");
        if self.family.is_some() || self.count(EXPERTS).is_ok_and(|count| count.is_some()) || !mentions_experts {
            return no_experts(&self.architecture);
        }
        let (architecture, keys) = (&self.architecture, EXPERTS.join(", "));
        error!(Unsupported, "cannot run the architecture {architecture:?}: its config.json has none of the keys {keys}")
    }

    /// An entry for each layer of the main stack.
    pub fn outlines(&self, options: &ModelOptions) -> Result<Vec<Outline>> {
        let experts =
            self.count(EXPERTS)?.filter(|_| self.get("enable_moe_block").is_none_or(|enabled| enabled != false));
        let experts = experts.filter(|&experts| experts > 0).ok_or_else(|| self.why_no_experts())?;
        let outline = Outline {
            hidden: self.required(HIDDEN)?,
            intermediate: Some(self.required(INTERMEDIATE)?),
            experts: Some(experts),
            top_k: self.required(TOP_K)?,
            activation: options.choose_activation(self.activation())?,
            weight_on_input: options.weight_on_input || self.family.is_some_and(|family| family.weight_on_input),
            expectation: Expectation::Dense,
        };
        let sparse = if self.family.is_some() { Expectation::Experts } else { Expectation::Likely };
        let layer = |has_experts| if has_experts { Outline { expectation: sparse, ..outline } } else { outline };
        Ok(self.expert_layers()?.into_iter().map(layer).collect())
    }
}
