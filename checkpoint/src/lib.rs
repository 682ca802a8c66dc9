//! From a model's name or files to layer specs and packed records: GGUF, safetensors, packed files and presets.
//!
//! [`Model::open`] reads headers alone. Weights are read one expert at a time, by [`Model::pack_expert`].
//!
//! This crate is a part of ftgen. The stable interface is what `ftgen` and `ftgen-runtime` export.

mod adapter;
mod config;
mod container;
mod description;
mod error;
mod family;
mod file;
mod gguf;
mod handover;
#[cfg(feature = "hub")]
mod hub;
mod hub_name;
mod intake;
mod json;
mod layer_config;
mod memory;
mod model;
mod names;
mod open;
mod options;
mod packed;
mod plan;
mod presets;
mod quantization;
mod reader;
mod records;
mod router;
mod safetensors;
mod stored;
mod synthetic;
mod tensor;

pub use description::{Description, KvCache, OtherWeights, Provenance};
pub use error::{CheckpointError, Result};
pub use family::{FAMILIES, Family};
pub use gguf::gguf_tensor_offsets;
pub use handover::Handover;
pub use hub_name::HubName;
pub use layer_config::LayerConfig;
pub use memory::MemoryTensor;
pub use model::{Layer, Model, describe_numbers};
pub use options::{ACTIVATIONS, ModelOptions, WRITERS};
pub use presets::preset_names;
pub use records::MappedLayer;
pub use router::Router;
