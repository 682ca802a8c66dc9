//! What a model's headers say beside its experts' specs. A packed file keeps it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub used: Provenance,
    /// The weights that stay with the engine, if the model has its files.
    pub other_weights: Option<OtherWeights>,
    pub kv_cache: Option<KvCache>,
}

/// What the specs were made from. In the tensors' names, `*` stands for a layer's or an expert's number.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// With their values, cut short.
    pub keys: BTreeMap<String, String>,
    pub tensors: BTreeSet<String>,
    /// The others in the expert blocks, such as routers and shared experts.
    pub left_to_the_engine: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherWeights {
    pub bytes: u64,
    /// Those that each token reads: not the table of embeddings, draft layers or other modalities.
    pub bytes_per_token: u64,
}

/// The engine's cache of attention's keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KvCache {
    /// For each token of the context.
    pub bytes: u64,
    /// For each token of the window, in the layers that see no more.
    pub windowed_bytes: u64,
    pub window: u64,
    /// The model has states or windows that the headers do not describe.
    pub is_rough: bool,
}

impl KvCache {
    pub fn bytes_for(&self, tokens: u64) -> u64 {
        self.bytes.saturating_mul(tokens).saturating_add(self.windowed_bytes.saturating_mul(tokens.min(self.window)))
    }
}
