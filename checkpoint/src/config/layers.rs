//! Which layers have experts.

use serde_json::Value;

use super::Config;
use crate::error::require;
use crate::model::MAX_LAYERS;
use crate::{Result, json};

/// LongCat has both of the first two, and counts its expert blocks in the first.
const LAYERS: &[&str] = &["num_layers", "num_hidden_layers", "block_count"];
const DENSE_LAYERS: &[&str] = &["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "dense_mlp_idx"];
const LAYER_STEP: &[&str] = &["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"];

impl Config {
    /// In GGUF, this counts the draft layers too.
    pub fn layer_count(&self) -> Result<usize> {
        let layers = self.count(LAYERS)?.or_else(|| Some(self.marked_layers()?.len()));
        let layers = layers.ok_or_else(|| self.missing(&LAYERS[1..]))?;
        require!(layers <= MAX_LAYERS, Unsupported, "{layers} layers; the limit is {MAX_LAYERS}");
        Ok(layers)
    }

    /// Step-3.5 writes its list as text.
    fn layer_list(&self, keys: &[&str]) -> Result<Option<Vec<usize>>> {
        self.parsed(keys, "a list of layers", |value| match value {
            Value::String(text) => text.split(',').map(|number| number.trim().parse().ok()).collect(),
            _ => value.as_array()?.iter().map(json::count).collect(),
        })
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
    pub(super) fn expert_layers(&self) -> Result<Vec<bool>> {
        let layers = self.layer_count()?;
        if let Some(marks) = self.marked_layers() {
            require!(marks.len() >= layers, Malformed, "config.json gives the kinds of too few of its {layers} layers");
            return Ok(marks[..layers].to_vec());
        }
        if let Some(listed) = self.layer_list(&["moe_layers", "moe_layers_enum"])? {
            return Ok((0..layers).map(|layer| listed.contains(&layer)).collect());
        }
        let first = self.count(DENSE_LAYERS)?.unwrap_or(self.family().dense_layers);
        let last = self.get("moe_layer_end_index").and_then(json::count).unwrap_or(layers);
        let step = self.count(LAYER_STEP)?.unwrap_or(1);
        let period = self.count(&["moe_layer_freq", "expert_layer_period"])?.unwrap_or(1).max(1);
        let phase = self.count(&["expert_layer_offset"])?.unwrap_or(0);
        let dense = self.layer_list(&["mlp_only_layers"])?.unwrap_or_default();
        let in_step = |layer: usize| (layer + 1).is_multiple_of(step) && layer % period == phase;
        Ok((0..layers)
            .map(|layer| (first..=last).contains(&layer) && in_step(layer) && !dense.contains(&layer))
            .collect())
    }
}
