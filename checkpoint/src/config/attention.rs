//! How large the engine's cache of keys and values is. It serves estimates alone, so nothing here is an error.

use serde_json::Value;

use super::{Config, HIDDEN, share_of};
use crate::description::KvCache;
use crate::json;

const HEADS: &[&str] = &["num_attention_heads", "attention.head_count"];
const KV_HEADS: &[&str] = &["num_key_value_heads", "attention.head_count_kv"];
const KEY_WIDTH: &[&str] = &["head_dim", "attention.key_length"];
const VALUE_WIDTH: &[&str] = &["v_head_dim", "attention.value_length"];
const LATENT_RANK: &[&str] = &["kv_lora_rank", "attention.kv_lora_rank"];
const ROPE_WIDTH: &[&str] = &["qk_rope_head_dim", "rope.dimension_count"];
const WINDOW: &[&str] = &["sliding_window", "attention.sliding_window"];
/// Keys with these parts mean states, indexes or compression that are not counted.
const UNCOUNTED: &[&str] =
    &["index", "compress", "linear_", "mamba", "ssm", "kda", "conv", "kv_shared", "shared_kv", "global_head"];
/// Engines keep 16-bit floats by default.
const VALUE_BYTES: u64 = 2;

impl Config {
    pub fn kv_cache(&self, layers: usize) -> Option<KvCache> {
        let window = self.size(0, WINDOW).filter(|_| self.peek("use_sliding_window").is_none_or(json::is_set));
        let is_rough = self.scopes[0].keys().any(|key| UNCOUNTED.iter().any(|part| key.contains(part)));
        let mut cache = KvCache { window: window.unwrap_or(0), is_rough, ..KvCache::default() };
        for layer in (0..layers).filter(|&layer| self.attends(layer)) {
            let bytes = VALUE_BYTES * self.cached_values(layer)?;
            match window.map(|_| self.slides(layer)) {
                Some(Some(true)) => cache.windowed_bytes += bytes,
                slides => {
                    cache.bytes += bytes;
                    cache.is_rough |= slides == Some(None);
                }
            }
        }
        Some(cache)
    }

    /// Bounded, so that no product of a few overflows.
    fn size(&self, layer: usize, keys: &[&str]) -> Option<u64> {
        let size = keys.iter().find_map(|key| json::count(share_of(layer, self.peek(key)?)?))?;
        (size <= 1 << 20).then_some(size as u64)
    }

    fn kind_of(&self, layer: usize) -> Option<&str> {
        ["layer_types", "layers_block_type"].iter().find_map(|key| self.peek(key)?.get(layer)?.as_str())
    }

    fn attends(&self, layer: usize) -> bool {
        if let Some(pattern) = self.peek("hybrid_override_pattern").and_then(Value::as_str) {
            return pattern.as_bytes().get(layer) == Some(&b'*');
        }
        match self.kind_of(layer) {
            Some(kind) => !["linear", "mamba", "conv", "moe", "mlp"].iter().any(|other| kind.contains(other)),
            None => (layer as u64 + 1).is_multiple_of(self.size(0, &["full_attention_interval"]).unwrap_or(1)),
        }
    }

    /// `None` where only the engine's code knows.
    fn slides(&self, layer: usize) -> Option<bool> {
        let flag = || self.peek("attention.sliding_window_pattern")?.get(layer).map(json::is_set);
        self.kind_of(layer).map(|kind| kind.contains("sliding")).or_else(flag)
    }

    /// For each token.
    fn cached_values(&self, layer: usize) -> Option<u64> {
        let heads = self.size(layer, KV_HEADS).or(self.size(layer, HEADS))?;
        if let Some(rank) = self.size(layer, LATENT_RANK).filter(|&rank| rank > 0 && heads > 0) {
            return Some(rank + self.size(layer, ROPE_WIDTH).unwrap_or(0));
        }
        let even_share = || Some(self.size(layer, HIDDEN)? / self.size(layer, HEADS)?.max(1));
        let key = self.size(layer, KEY_WIDTH).or_else(even_share)?;
        Some(heads * (key + self.size(layer, VALUE_WIDTH).unwrap_or(key)))
    }
}
