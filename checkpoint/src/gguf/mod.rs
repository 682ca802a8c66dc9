//! A GGUF model, whole or in shards.

mod header;

use std::sync::Arc;

use ftgen_formats::Activation;
use rayon::prelude::*;

pub(crate) use self::header::MAGIC;
use self::header::{Header, Value};
use crate::error::{error, require};
use crate::family::{self, Family, UNKNOWN};
use crate::file::{Data, Folder, MAX_SHARDS};
use crate::intake::Intake;
use crate::model::{MAX_LAYERS, no_experts};
use crate::plan::{Expectation, Outline};
use crate::quantization::Quantization;
use crate::tensor::{Place, split_layer};
use crate::{Model, ModelOptions, Result};

/// `file` is any shard, and `name` its name in the folder.
pub(crate) fn open(folder: &dyn Folder, name: &str, file: &Arc<dyn Data>, options: &ModelOptions) -> Result<Model> {
    let mut header = Header::read(file)?;
    let shards = header.count("split.count", 0)?.unwrap_or(1);
    if shards > 1 {
        header = join_shards(folder, name, shards)?;
    }
    let tensors = std::mem::take(&mut header.tensors);
    let Some(Value::Text(architecture)) = header.keys.get("general.architecture") else {
        return Err(error!(Malformed, "the key general.architecture is missing"));
    };
    let rotated = header.keys.keys().any(|key| key.starts_with("prism.hadamard"));
    require!(!rotated, Unsupported, "the weights need a Hadamard transform of their inputs, which ftgen lacks");
    let keys = Keys { header: &header, architecture, family: Family::of_gguf_name(architecture).unwrap_or(&UNKNOWN) };

    let layers = keys.required("block_count", 0)?.saturating_sub(keys.count("nextn_predict_layers", 0)?.unwrap_or(0));
    require!(layers <= MAX_LAYERS, Unsupported, "{layers} layers; the limit is {MAX_LAYERS}");
    let named = tensors.iter().filter_map(|tensor| split_layer(&tensor.name));
    let routed: Vec<_> = named.filter(|(_, name)| *name == "ffn_gate_inp.weight").map(|(layer, _)| layer).collect();
    let mut named = tensors.iter().filter_map(|tensor| split_layer(&tensor.name));
    if routed.is_empty() && !named.any(|(layer, name)| layer < layers && !matches!(Place::of(name), Ok(None))) {
        return Err(no_experts(architecture));
    }
    let outlines = (0..layers).map(|layer| keys.outline(layer, routed.contains(&layer), options));
    // Conversion has undone any transposing and interleaving, as for an unknown family.
    let mut intake = Intake::of(outlines.collect::<Result<Vec<_>>>()?, &UNKNOWN);
    intake.push_all(tensors)?;
    Model::from_plans(architecture, intake.settle(|_| Arc::new(Quantization::implied()))?, header.files)
}

/// What `name-00001-of-00003.gguf` has before its numbers.
pub(crate) fn shard_stem(name: &str) -> Option<&str> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    [number, count].iter().all(|digits| digits.len() == 5 && digits.parse::<u32>().is_ok()).then_some(stem)
}

/// The first shard's keys, with every shard's tensors.
fn join_shards(folder: &dyn Folder, name: &str, count: usize) -> Result<Header> {
    require!(count <= MAX_SHARDS, Unsupported, "{count} shards; the limit is {MAX_SHARDS}");
    let renamed = || error!(NotFound, "this is one of {count} shards, but is not named NAME-00001-of-{count:05}.gguf");
    let stem = shard_stem(name).ok_or_else(renamed)?;
    let read = |index: usize| {
        let name = format!("{stem}-{:05}-of-{count:05}.gguf", index + 1);
        let header = Header::read(&folder.shard(&name)?).map_err(|error| error.within(&name))?;
        let own = header.count("split.no", 0)? == Some(index) && header.count("split.count", 0)? == Some(count);
        require!(own, Malformed, "{name} says that it is another shard than its name does");
        Ok(header)
    };
    let mut shards = (0..count).into_par_iter().map(read).collect::<Vec<_>>().into_iter();
    let mut first = shards.next().expect("there are several shards")?;
    for shard in shards {
        let Header { tensors, files, .. } = shard?;
        first.tensors.extend(tensors);
        first.files.extend(files);
    }
    let found = first.tensors.len();
    let stated = first.count("split.tensors.count", 0)?.unwrap_or(found);
    require!(found == stated, Malformed, "the shards hold {found} tensors, not {stated}; are they of one model?");
    Ok(first)
}

/// The keys under the architecture's name.
struct Keys<'a> {
    header: &'a Header,
    architecture: &'a str,
    family: &'a Family,
}

impl Keys<'_> {
    fn count(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        self.header.count(&format!("{}.{key}", self.architecture), layer)
    }

    fn required(&self, key: &str, layer: usize) -> Result<usize> {
        let missing = || error!(Malformed, "the key {:?} is missing", format!("{}.{key}", self.architecture));
        self.count(key, layer)?.ok_or_else(missing)
    }

    fn activation(&self, layer: usize) -> Result<Activation> {
        let activation = self.family.activation(self.architecture)?;
        match (self.header.number(&format!("{}.swiglu_clamp_exp", self.architecture), layer)?, activation) {
            (None, Activation::GptOss { .. }) => Ok(activation),
            (limit, _) => family::with_stated_limit(activation, limit.unwrap_or(0.0) as f32),
        }
    }

    /// Pruned models vary their experts' count and width by layer, and only the shapes always say so.
    fn outline(&self, layer: usize, has_router: bool, options: &ModelOptions) -> Result<Outline> {
        let latent = self.count("moe_latent_size", layer)?.filter(|&size| size > 0);
        Ok(Outline {
            hidden: latent.map_or_else(|| self.required("embedding_length", layer), Ok)?,
            intermediate: None,
            experts: None,
            top_k: self.required("expert_used_count", layer)?,
            activation: options.choose_activation(self.activation(layer))?,
            weight_on_input: options.weight_on_input || self.family.weight_on_input,
            expectation: if has_router { Expectation::Experts } else { Expectation::Dense },
        })
    }
}
