//! What a `config.json`, or the keys of a GGUF file, say of a model. Writers borrow each other's names for keys, so both
//! are read through the same lists.

mod activation;
mod attention;
mod layers;

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::Value;

use crate::error::{error, require};
use crate::family::{Family, UNKNOWN};
use crate::intake::Stated;
use crate::json::{self, Object};
use crate::model::no_experts;
use crate::plan::{Expectation, Outline};
use crate::{CheckpointError, ModelOptions, Result};

// Where several keys of a list are present, the first counts. The last is llama.cpp's.
const HIDDEN: &[&str] = &["hidden_size", "embedding_length"];
const LATENT: &[&str] = &["moe_latent_size", "routed_expert_hidden_size", "expert_latent_length"];
const WIDTH: &[&str] = &["moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"];
const EXPERTS: &[&str] = &["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts", "expert_count"];
const TOP_K: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_top_k",
    "moe_topk",
    "experts_per_token",
    "expert_used_count",
];
/// A multimodal model nests its language model under these.
const NESTS: [&str; 4] = ["thinker_config", "text_config", "language_config", "llm_config"];

pub(crate) struct Config {
    /// The language model's keys, then those around them.
    scopes: Vec<Object>,
    is_gguf: bool,
    pub architecture: String,
    pub family: Option<&'static Family>,
    /// The keys that have been read, with their values.
    used: Mutex<BTreeMap<String, String>>,
}

impl Config {
    pub fn new(top: Object) -> Result<Self> {
        let nested = |scope: &Object| NESTS.iter().find_map(|nest| scope.get(*nest)?.as_object().cloned());
        let mut scopes: Vec<_> = std::iter::successors(Some(top), nested).take(NESTS.len()).collect();
        let names: Vec<_> = scopes.iter().filter_map(|scope| scope.get("model_type")?.as_str()).collect();
        let architecture = names.first().ok_or_else(|| error!(Malformed, "config.json has no model_type"))?.to_string();
        let family = names.iter().find_map(|name| Family::of_model_type(name));
        scopes.reverse();
        Ok(Self { scopes, is_gguf: false, architecture, family, used: Mutex::default() })
    }

    /// `keys` are those under the architecture's name, without it.
    pub fn of_gguf(architecture: &str, keys: Object) -> Self {
        let family = Family::of_gguf_name(architecture);
        Self { scopes: vec![keys], is_gguf: true, architecture: architecture.into(), family, used: Mutex::default() }
    }

    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    pub fn family(&self) -> &'static Family {
        self.family.unwrap_or(&UNKNOWN)
    }

    /// Null counts as absent.
    fn peek(&self, key: &str) -> Option<&Value> {
        self.scopes.iter().find_map(|scope| scope.get(key).filter(|value| !value.is_null()))
    }

    /// [`Config::peek`], for a key that decides something.
    fn get(&self, key: &str) -> Option<&Value> {
        let value = self.peek(key)?;
        self.used.lock().expect("nothing panics under it").entry(key.into()).or_insert_with(|| json::brief(value));
        Some(value)
    }

    pub fn used_keys(&self) -> BTreeMap<String, String> {
        self.used.lock().expect("nothing panics under it").clone()
    }

    pub fn quantization(&self) -> Option<&Value> {
        self.get("quantization_config").or_else(|| self.get("compression_config"))
    }

    /// For messages.
    fn place_of(&self, key: &str) -> String {
        let full = format!("{}.{key}", self.architecture);
        if self.is_gguf { format!("the key {full:?}") } else { format!("{} in config.json", key.escape_debug()) }
    }

    fn parsed<'a, T>(&'a self, keys: &[&str], what: &str, parse: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some((key, value)) = keys.iter().find_map(|key| Some((key, self.get(key)?))) else { return Ok(None) };
        let wrong = || error!(Malformed, "{} is {}, not {what}", self.place_of(key), json::brief(value));
        parse(value).map(Some).ok_or_else(wrong)
    }

    pub fn count(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.parsed(keys, "a count", json::count)
    }

    fn count_in(&self, layer: usize, keys: &[&str]) -> Result<Option<usize>> {
        self.parsed(keys, "a count, or one for each layer", |value| json::count(share_of(layer, value)?))
    }

    fn number_in(&self, layer: usize, keys: &[&str]) -> Result<Option<f32>> {
        let parse =
            |value| share_of(layer, value).and_then(|own| if own.is_null() { Some(0.0) } else { json::number(own) });
        Ok(self.parsed(keys, "a number, or one for each layer", parse)?.map(|number| number as f32))
    }

    fn missing(&self, keys: &[&str]) -> CheckpointError {
        match self.is_gguf {
            true => error!(Malformed, "{} is missing", self.place_of(keys[keys.len() - 1])),
            false => error!(Malformed, "config.json has no {}, under any name that ftgen knows", keys[0]),
        }
    }

    fn required_in(&self, layer: usize, keys: &[&str]) -> Result<usize> {
        self.count_in(layer, keys)?.ok_or_else(|| self.missing(keys))
    }

    /// Every count under these keys. Any of them may be the one that the model's code reads.
    fn all_counts(&self, keys: &[&str]) -> Vec<usize> {
        let values = keys.iter().filter_map(|key| self.peek(key));
        values
            .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), |list| list))
            .filter_map(json::count)
            .collect()
    }

    pub fn stated(&self) -> Stated {
        Stated { counts: Some(self.all_counts(EXPERTS)), widths: Some(self.all_counts(WIDTH)) }
    }

    pub fn declares_experts(&self) -> bool {
        self.all_counts(EXPERTS).iter().any(|&count| count > 0)
            && self.peek("enable_moe_block").is_none_or(|on| on != false)
    }

    fn why_no_experts(&self) -> CheckpointError {
        let mentions_experts =
            self.scopes.last().is_some_and(|top| Value::from(top.clone()).to_string().contains("experts"));
        if let Err(error) = self.count_in(0, EXPERTS) {
            return error;
        }
        if self.family.is_some() || !self.all_counts(EXPERTS).is_empty() || !mentions_experts {
            return no_experts(&self.architecture);
        }
        let (architecture, keys) = (&self.architecture, EXPERTS.join(", "));
        error!(Unsupported, "cannot run the architecture {architecture:?}: its config.json has none of the keys {keys}")
    }

    /// A layer whose experts' count and width are left to its tensors.
    pub fn outline(&self, layer: usize, expectation: Expectation, options: &ModelOptions) -> Result<Outline> {
        let activation = self.activation(layer, options)?;
        // A writer may give each of these keys, with 0 for those that the model does not use.
        let sizes = LATENT.iter().map(|key| self.count_in(layer, &[key])).collect::<Result<Vec<_>>>()?;
        let latent = sizes.into_iter().flatten().find(|&size| size > 0);
        let on_input = self.get("moe_apply_router_weight_on_input").is_some_and(json::is_set);
        Ok(Outline {
            hidden: latent.map_or_else(|| self.required_in(layer, HIDDEN), Ok)?,
            intermediate: None,
            experts: None,
            top_k: self.required_in(layer, TOP_K)?,
            activation,
            weight_on_input: options.weight_on_input || on_input || self.family().weight_on_input,
            expectation,
        })
    }

    /// An entry for each layer of the main stack, from a `config.json` alone.
    pub fn outlines(&self, options: &ModelOptions) -> Result<Vec<Outline>> {
        if let Some(family) = self.family.filter(|_| options.activation.is_none()) {
            family.activation(&self.architecture)?;
        }
        require!(self.declares_experts(), Unsupported, "{}", self.why_no_experts());
        self.refuse_unknown_activation_keys(options)?;
        let widths =
            if self.family().has_one_width && self.peek("intermediate_size").is_some() { &WIDTH[2..] } else { WIDTH };
        let sparse = if self.family.is_some() { Expectation::Experts } else { Expectation::Likely };
        let outline = |(layer, has_experts): (usize, bool)| {
            let (experts, width) = (self.required_in(layer, EXPERTS)?, self.required_in(layer, widths)?);
            let expectation = if has_experts && experts > 0 { sparse } else { Expectation::Dense };
            Ok(Outline {
                experts: Some(experts),
                intermediate: Some(width),
                ..self.outline(layer, expectation, options)?
            })
        };
        self.expert_layers()?.into_iter().enumerate().map(outline).collect()
    }
}

/// A key's one value, or this layer's.
fn share_of(layer: usize, value: &Value) -> Option<&Value> {
    value.as_array().map_or(Some(value), |list| list.get(layer))
}
