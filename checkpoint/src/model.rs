//! An opened model: its expert layers, and the way to their weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ftgen_core::output::Inputs;
use ftgen_core::{disk, workers};
use ftgen_formats::{LayerSpec, RecordLayout};
use rayon::prelude::*;

use crate::error::{error, require};
use crate::file::Data;
use crate::plan::Plan;
use crate::records::PackedFile;
use crate::router::Routers;
use crate::{CheckpointError, Description, MappedLayer, Result, Router};

pub(crate) const MAX_LAYERS: usize = 1024;

/// Parts of the names of a model folder's other files.
const COMPANIONS: [&str; 9] = [
    "config.json",
    ".index.json",
    "tokenizer",
    "vocab.",
    "merges.txt",
    "_tokens",
    "chat_template.",
    "adapter_model.",
    ".model",
];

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
    pub(crate) layouts: Vec<RecordLayout>,
    pub(crate) weights: Weights,
    pub(crate) routers: Routers,
    pub(crate) description: Description,
    /// The files that it was read from, beside its shards.
    pub(crate) sources: Vec<PathBuf>,
    pub(crate) gguf_name: Option<String>,
}

pub(crate) enum Weights {
    Synthetic {
        seed: u64,
    },
    Stored {
        /// One for each layer.
        plans: Vec<Plan>,
        /// Also those that hold no experts.
        shards: Vec<Arc<dyn Data>>,
        /// By layer and expert, where packing releases the tensors: whether it has begun.
        spent: Option<Vec<Vec<AtomicBool>>>,
    },
    Packed(Box<PackedFile>),
}

pub(crate) fn no_experts(architecture: &str) -> CheckpointError {
    error!(
        Unsupported,
        "this {architecture:?} model is dense: it has no MoE layers, and ftgen runs routed experts only"
    )
}

pub(crate) fn check_layers(architecture: &str, layers: &[Layer]) -> Result<()> {
    let last = layers.last().ok_or_else(|| no_experts(architecture))?.number;
    require!(last < MAX_LAYERS, Unsupported, "there is a layer {last}; the limit is {MAX_LAYERS} layers");
    require!(layers.is_sorted_by(|a, b| a.number < b.number), Malformed, "the layers are out of order");
    layers.iter().try_for_each(|Layer { number, spec }| {
        spec.validate().map_err(|error| CheckpointError::from(error).within(format_args!("layer {number}")))
    })
}

impl Model {
    /// Layers 0, 1, ... with seeded random weights.
    pub fn synthetic(specs: Vec<LayerSpec>, seed: u64) -> Result<Self> {
        let layers = specs.into_iter().enumerate().map(|(number, spec)| Layer { number, spec }).collect();
        Self::new("synthetic", layers, Weights::Synthetic { seed })
    }

    pub(crate) fn from_plans(
        architecture: &str,
        plans: Vec<(Layer, Plan)>,
        shards: Vec<Arc<dyn Data>>,
    ) -> Result<Self> {
        let (layers, plans): (Vec<_>, Vec<_>) = plans.into_iter().unzip();
        let unspent = |layer: &Layer| (0..layer.spec.experts).map(|_| AtomicBool::new(false)).collect();
        let released = plans.iter().flat_map(Plan::files).any(|file| file.is_released_by_packing());
        let spent = released.then(|| layers.iter().map(unspent).collect());
        Self::new(architecture, layers, Weights::Stored { plans, shards, spent })
    }

    pub(crate) fn new(architecture: &str, layers: Vec<Layer>, weights: Weights) -> Result<Self> {
        check_layers(architecture, &layers)?;
        let layouts = layers.iter().map(|layer| RecordLayout::new(&layer.spec)).collect();
        Ok(Self {
            architecture: architecture.to_owned(),
            layers,
            layouts,
            weights,
            routers: Routers::default(),
            description: Description::default(),
            sources: Vec::new(),
            gguf_name: None,
        })
    }

    pub(crate) fn described(self, description: Description) -> Self {
        Self { description, ..self }
    }

    pub(crate) fn routed_by(self, routers: Routers) -> Self {
        Self { routers, ..self }
    }

    /// Reads a layer's router, if the model has it in a float type.
    pub fn router(&self, number: usize) -> Option<Router> {
        let layer = self.layer(number).ok()?;
        match &self.weights {
            Weights::Packed(file) => file.router(layer).ok().flatten(),
            _ => self.routers.read(number, &layer.spec),
        }
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    /// `model_type` or `general.architecture`. It comes from the checkpoint: treat it as data.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// Whether the weights are made up.
    pub fn is_synthetic(&self) -> bool {
        match &self.weights {
            Weights::Synthetic { .. } => true,
            Weights::Packed(file) => file.synthetic,
            Weights::Stored { .. } => false,
        }
    }

    pub fn is_packed(&self) -> bool {
        matches!(self.weights, Weights::Packed(_))
    }

    /// For a GGUF model, its first shard: the name within its folder or repository, and the path on this machine.
    pub fn gguf_file(&self) -> Option<(&str, &Path)> {
        let Weights::Stored { shards, .. } = &self.weights else { return None };
        Some((self.gguf_name.as_deref()?, shards.first()?.path()?))
    }

    /// In rising order of their numbers; never empty.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn layer(&self, number: usize) -> Result<&Layer> {
        Ok(&self.layers[self.index_of(number)?])
    }

    pub(crate) fn index_of(&self, number: usize) -> Result<usize> {
        self.layers.binary_search_by_key(&number, |layer| layer.number).map_err(|_| {
            let known = describe_numbers(self.layers.iter().map(|layer| layer.number));
            error!(NotFound, "layer {number} has no experts; the model's expert layers are {known}")
        })
    }

    /// The files that hold these layers, each once. The whole model has every shard, so that it opens offline.
    fn files(&self, indices: BTreeSet<usize>) -> Vec<&Arc<dyn Data>> {
        let Weights::Stored { plans, shards, .. } = &self.weights else { return Vec::new() };
        if indices.len() == plans.len() {
            return shards.iter().collect();
        }
        let files = indices.into_iter().flat_map(|index| plans[index].files());
        files.map(|file| (Arc::as_ptr(file).addr(), file)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Whether a canonical path is one of the checkpoint's shards.
    pub(crate) fn is_read_from(&self, path: &Path) -> bool {
        let files = self.files((0..self.layers.len()).collect());
        files.iter().filter_map(|file| file.path()?.canonicalize().ok()).any(|own| own == path)
    }

    /// What no output may replace: its shards, and the files beside them that models usually have.
    pub fn own_files(&self) -> Inputs {
        let shards: Vec<_> =
            self.files((0..self.layers.len()).collect()).into_iter().filter_map(|file| file.path()).collect();
        let is_folder_s = |shard: &&&Path| shard.extension().is_some_and(|extension| extension == "safetensors");
        let beside = shards.first().filter(is_folder_s).and_then(|shard| disk::folder_of(shard).read_dir().ok());
        let companions = beside
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| COMPANIONS.iter().any(|part| entry.file_name().to_string_lossy().contains(part)));
        let role = "a file of the model itself";
        Inputs::default().with(role, &shards).with(role, &self.sources).with(role, companions.map(|entry| entry.path()))
    }

    /// Downloads the files that these layers still lack, calling `progress(bytes so far, bytes in all)`. It is never
    /// called if nothing is lacking.
    pub fn download(&self, numbers: &[usize], progress: &(dyn Fn(u64, u64) + Sync)) -> Result<()> {
        let files = self.files(numbers.iter().map(|&number| self.index_of(number)).collect::<Result<_>>()?);
        let (total, done) = (files.iter().map(|file| file.missing_bytes()).sum(), AtomicU64::new(0));
        let advance = |bytes| progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
        if files.iter().all(|file| file.missing_bytes() == 0) {
            return files.iter().try_for_each(|file| file.download(&advance));
        }
        workers::run(|| files.par_iter().try_for_each(|file| file.download(&advance)))
    }

    /// Writes every byte of an expert's record, which has the size that the layer's [`RecordLayout`] gives. Holds a
    /// band of stored rows at a time, or one matrix if it is stored in another order.
    pub fn pack_expert(&self, number: usize, expert: usize, record: &mut [u8]) -> Result<()> {
        let index = self.index_of(number)?;
        let (spec, layout) = (&self.layers[index].spec, &self.layouts[index]);
        require!(expert < spec.experts, NotFound, "layer {number} has {} experts, so no expert {expert}", spec.experts);
        match &self.weights {
            Weights::Synthetic { seed } => {
                layout.synthesize(seed.rotate_left(32) ^ (number << 16 | expert) as u64, record);
                Ok(())
            }
            Weights::Stored { plans, spent: None, .. } => plans[index].pack(spec, layout, expert, record),
            Weights::Stored { plans, spent: Some(spent), .. } => {
                let again = spent[index][expert].swap(true, Ordering::Relaxed);
                require!(!again, BadOptions, "weights that were handed over can be loaded once; hand them over again");
                plans[index].pack(spec, layout, expert, record)?;
                plans[index].release(expert, spec.experts);
                Ok(())
            }
            Weights::Packed(file) => file
                .copy_record(index, layout, expert, record)
                .map_err(|error| error.within(format_args!("expert {expert} of layer {number}"))),
        }
    }

    /// The memory that packing every expert gives back.
    pub fn bytes_freed_by_packing(&self) -> u64 {
        let Weights::Stored { plans, .. } = &self.weights else { return 0 };
        plans.iter().flat_map(Plan::files).filter(|file| file.is_released_by_packing()).map(|file| file.len()).sum()
    }

    /// The layer's records in place, if the model is a packed file.
    pub fn mapped(&self, number: usize) -> Result<Option<MappedLayer>> {
        let index = self.index_of(number)?;
        let Weights::Packed(file) = &self.weights else { return Ok(None) };
        file.layer(index, &self.layouts[index]).map(Some)
    }
}

/// Rising numbers as runs: `1, 3-5`.
pub fn describe_numbers(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.into_iter().collect();
    let describe = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(describe).collect::<Vec<_>>().join(", ")
}
