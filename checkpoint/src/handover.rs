//! Weights that an engine hands over one tensor at a time.
//!
//! A record interleaves an expert's tensors, and a layer's formats are known only when all have come. So they are kept
//! as they are, and loading gives each expert's pages back as it packs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ftgen_core::os::memory::discard;
use memmap2::MmapMut;
use serde_json::Value;

use crate::config::Config;
use crate::error::{error, require};
use crate::intake::Intake;
use crate::memory::NO_EXPERT_TENSOR;
use crate::model::MAX_LAYERS;
use crate::names::{Place, split_layer};
use crate::quantization::Quantization;
use crate::router::Routers;
use crate::{CheckpointError, LayerConfig, MemoryTensor, Model, ModelOptions, Result, json};

/// A smaller tensor would waste much of its last page.
const FEWEST_MAPPED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Handover {
    intake: Intake,
    routers: Routers,
    /// The model's own, if it declared the layers.
    config: Option<Config>,
    /// Of the layers that were declared one by one.
    quantizations: BTreeMap<usize, Option<Value>>,
    options: ModelOptions,
}

impl Handover {
    /// With the layers of a `config.json`, or those of them that `layers` lists.
    pub fn from_config(text: &str, options: &ModelOptions, layers: Option<&[usize]>) -> Result<Self> {
        let config = Config::new(json::parse(text).map_err(|error| error.within("the configuration"))?)?;
        let mut intake = Intake::of(config.outlines(options)?, config.family().arrangement);
        // An expert that the engine has forgotten must not pass for a pruned one.
        intake.stated.widths = config.stated().widths;
        if let Some(numbers) = layers {
            intake.keep(numbers);
        }
        Ok(Self { intake, config: Some(config), options: options.clone(), ..Self::default() })
    }

    pub fn declare(&mut self, number: usize, layer: &LayerConfig) -> Result<()> {
        require!(number < MAX_LAYERS, Unsupported, "there is a layer {number}; the limit is {MAX_LAYERS} layers");
        require!(!self.intake.is_declared(number), BadOptions, "layer {number} is declared already");
        self.intake.declare(number, layer.declaration().map_err(|error| error.within(format_args!("layer {number}")))?);
        self.quantizations.insert(number, layer.quantization.clone());
        Ok(())
    }

    /// Whether a tensor of this name would be kept.
    pub fn wants(&self, name: &str) -> Result<bool> {
        if self.options.ignores(name) {
            return Ok(false);
        }
        if self.intake.place_of(name)?.is_some() {
            return Ok(true);
        }
        // A configuration leaves out draft layers on purpose. An engine that declares each layer has forgotten one.
        match split_layer(name).filter(|(_, rest)| self.config.is_none() && !matches!(Place::of(rest), Ok(None))) {
            Some((layer, _)) => {
                Err(error!(BadOptions, "the tensor {name:?} is of layer {layer}, which is not declared"))
            }
            None => Ok(false),
        }
    }

    pub fn is_router(&self, name: &str) -> bool {
        Routers::want(name)
    }

    pub fn push_copy(&mut self, name: &str, kind: &str, shape: &[usize], bytes: &[u8]) -> Result<()> {
        if !self.wants(name)? && !self.is_router(name) {
            return Ok(());
        }
        if bytes.len() < FEWEST_MAPPED_BYTES {
            return self.push(MemoryTensor::new(name, kind, shape, bytes.to_vec()).released_by(|_| {}));
        }
        let mut copy = MmapMut::map_anon(bytes.len()).map_err(CheckpointError::io(name.as_ref()))?;
        copy.copy_from_slice(bytes);
        // SAFETY: the copy is this tensor's alone, and a model never reads a share that it has released.
        self.push(MemoryTensor::new(name, kind, shape, copy).released_by(|share| _ = unsafe { discard(share) }))
    }

    pub fn push(&mut self, tensor: MemoryTensor) -> Result<()> {
        if self.wants(&tensor.name)? {
            return self.intake.push(tensor.checked()?).map(drop);
        }
        // The experts run without a router, so a malformed one is no error.
        tensor.checked().iter().for_each(|tensor| self.routers.note(tensor));
        Ok(())
    }

    pub fn finish(self) -> Result<Model> {
        require!(!self.intake.is_empty(), NotFound, "{NO_EXPERT_TENSOR}");
        let shared = self.config.as_ref().and_then(Config::quantization);
        let mut quantizations = BTreeMap::new();
        for number in self.intake.quantized_layers() {
            if let Some(config) = self.quantizations.get(&number).map_or(shared, Option::as_ref) {
                quantizations.insert(number, Arc::new(Quantization::new(config, &self.options)?));
            }
        }
        let plans = self.intake.settle(|number| quantizations.get(&number).cloned().unwrap_or_default())?;

        // Experts without one of their biases would run, and be wrong.
        let biased = self.config.as_ref().is_some_and(|config| config.family().biased);
        let matrices =
            || plans.iter().flat_map(|(layer, _)| layer.spec.matrices().map(move |matrix| (layer.number, matrix)));
        let has_some = biased && matrices().any(|(_, (_, matrix))| matrix.bias);
        if let Some((layer, (projection, _))) = matrices().find(|(_, (_, matrix))| has_some && !matrix.bias) {
            return Err(error!(
                NotFound,
                "a tensor is missing: layer {layer} has no bias for its {} matrix",
                projection.name()
            ));
        }
        let architecture = self.config.as_ref().map_or("memory", |config| &config.architecture);
        Model::from_plans(architecture, plans, Vec::new())?.routed_by(self.routers).with_adapter(&self.options)
    }
}
