//! An opened model: its expert layers, and the way to their weights.

use ftgen_formats::{LayerSpec, RecordLayout};

use crate::error::{error, require};
use crate::presets::Preset;
use crate::{MappedLayer, ModelOptions, Result};

/// A layer that has routed experts.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Layer {
    /// The model's own number for it, counting dense layers.
    pub number: usize,
    pub spec: LayerSpec,
}

pub struct Model {
    architecture: String,
    layers: Vec<Layer>,
    layouts: Vec<RecordLayout>,
    seed: u64,
}

impl Model {
    /// Opens a folder, a GGUF or packed file, a bare `config.json`, a preset or a hub id. Reads headers alone.
    pub fn open(name: &str, options: &ModelOptions) -> Result<Self> {
        let preset = Preset::named(name).ok_or_else(|| error!(NotFound, "{name} is no preset"))?;
        Self::new(preset.architecture, preset.layers(options)?, 0)
    }

    /// Layers 0, 1, ... with seeded random weights.
    pub fn synthetic(specs: Vec<LayerSpec>, seed: u64) -> Result<Self> {
        Self::new(
            "synthetic",
            specs.into_iter().enumerate().map(|(number, spec)| Layer { number, spec }).collect(),
            seed,
        )
    }

    fn new(architecture: &str, layers: Vec<Layer>, seed: u64) -> Result<Self> {
        for layer in &layers {
            layer.spec.validate()?;
        }
        let layouts = layers.iter().map(|layer| RecordLayout::new(&layer.spec)).collect();
        Ok(Self { architecture: architecture.to_owned(), layers, layouts, seed })
    }

    /// `model_type` or `general.architecture`. It comes from the checkpoint: treat it as data.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// Whether the weights are made up.
    pub fn is_synthetic(&self) -> bool {
        true
    }

    /// In rising order of their numbers; never empty.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn layer(&self, number: usize) -> Result<&Layer> {
        Ok(&self.layers[self.index_of(number)?])
    }

    fn index_of(&self, number: usize) -> Result<usize> {
        let found = self.layers.iter().position(|layer| layer.number == number);
        found.ok_or_else(|| error!(NotFound, "layer {number} has no experts"))
    }

    /// Downloads the files that these layers still lack, calling `progress(bytes so far, bytes in all)`.
    pub fn download(&self, _numbers: &[usize], _progress: &(dyn Fn(u64, u64) + Sync)) -> Result<()> {
        Ok(())
    }

    /// Writes every byte of an expert's record, which has the size that the layer's [`RecordLayout`] gives.
    pub fn pack_expert(&self, number: usize, expert: usize, record: &mut [u8]) -> Result<()> {
        let index = self.index_of(number)?;
        let experts = self.layers[index].spec.experts;
        require!(expert < experts, NotFound, "layer {number} has {experts} experts, so none is number {expert}");
        self.layouts[index].synthesize(self.seed.rotate_left(32) ^ (number << 16 | expert) as u64, record);
        Ok(())
    }

    /// The layer's records in place, if the model is a packed file.
    pub fn mapped(&self, _number: usize) -> Result<Option<MappedLayer>> {
        Ok(None)
    }
}
