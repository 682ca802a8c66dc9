//! A GGUF model, whole or in shards.

mod header;
mod types;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use ftgen_core::workers;
use rayon::prelude::*;
use serde_json::Value;

use self::header::Header;
pub(crate) use self::header::MAGIC;
use crate::config::Config;
use crate::error::{error, require};
use crate::family::{Arrangement, Family};
use crate::file::{Data, Folder, LocalFile, MAX_SHARDS};
use crate::intake::Intake;
use crate::model::no_experts;
use crate::names::{Place, split_layer};
use crate::plan::Expectation;
use crate::quantization::Quantization;
use crate::stored::Stored;
use crate::tensor::Tensor;
use crate::{Model, ModelOptions, Result};

/// `file` is any shard, and `name` its name in the folder.
pub(crate) fn open(folder: &dyn Folder, name: &str, file: &Arc<dyn Data>, options: &ModelOptions) -> Result<Model> {
    let mut header = Header::read(file)?;
    let shards = header.count("split.count")?.unwrap_or(1);
    if shards > 1 {
        header = join_shards(folder, name, shards)?;
    }
    let Header { keys, tensors, files } = header;
    let architecture = keys.get("general.architecture").and_then(Value::as_str);
    let architecture = architecture.ok_or_else(|| error!(Malformed, "the key general.architecture is missing"))?;
    let rotated = keys.keys().any(|key| key.contains("hadamard") && !options.ignores(key));
    require!(!rotated, Unsupported, "the weights need a Hadamard transform of their inputs, which ftgen lacks");
    let is_adapter = keys.get("general.type").is_some_and(|kind| kind == "adapter");
    require!(!is_adapter, Unsupported, "this is an adapter, not a model; merge it with llama.cpp's llama-export-lora");
    let prefix = format!("{architecture}.");
    let own_keys = keys.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
    let config = Config::of_gguf(architecture, own_keys.collect());

    let layers_with = |has: fn(&str) -> bool| -> BTreeSet<_> {
        tensors
            .iter()
            .filter_map(|tensor| split_layer(&tensor.name))
            .filter(|(_, name)| has(name))
            .map(|(layer, _)| layer)
            .collect()
    };
    let (routed, drafts) =
        (layers_with(|name| name == "ffn_gate_inp.weight"), layers_with(|name| name.starts_with("nextn.")));
    if !config.declares_experts()
        && routed.is_empty()
        && layers_with(|name| !matches!(Place::of(name), Ok(None))).is_empty()
    {
        return Err(no_experts(architecture));
    }
    // Some files declare a draft layer and hold none. Its own tensors tell.
    let blocks = config.layer_count()?;
    let first_draft = blocks.saturating_sub(config.count(&["nextn_predict_layers"])?.unwrap_or(0));
    let layers = drafts.range(first_draft..blocks).next().copied().unwrap_or(blocks);

    config.refuse_unknown_activation_keys(options)?;
    let outline = |layer| {
        config.outline(layer, if routed.contains(&layer) { Expectation::Experts } else { Expectation::Dense }, options)
    };
    let intake =
        Intake::of((0..layers).map(outline).collect::<Result<Vec<_>>>()?, arrangement(&config, &tensors, options)?);
    let mut model =
        Stored { config: &config, intake, tensors, shards: files }.open(options, || Ok(Quantization::implied()))?;
    model.gguf_name =
        Some(shard_stem(name).filter(|_| shards > 1).map_or(name.into(), |stem| shard_name(stem, 0, shards)));
    Ok(model)
}

/// llama.cpp's converter undoes any transposing and interleaving. Ollama's keeps gpt-oss's alternating rows.
fn arrangement(config: &Config, tensors: &[Tensor], options: &ModelOptions) -> Result<Arrangement> {
    let ollama = Family::of_gguf_name("gptoss").expect("a row of the table").arrangement;
    let is_merged = tensors.iter().any(|tensor| tensor.name.ends_with(".ffn_gate_up_exps.weight"));
    match (config.architecture.as_str(), options.writer()?) {
        ("gptoss" | "gpt-oss", Some("ollama")) | ("gptoss", None) => Ok(ollama),
        ("gpt-oss", None) if is_merged => Err(error!(
            Unsupported,
            "its gate and up matrices are merged, in alternating rows if Ollama wrote it and in halves if llama.cpp did; \
             set the option `writer` to ollama or llama.cpp"
        )),
        _ => Ok(Arrangement::default()),
    }
}

/// What `name-00001-of-00003.gguf` has before its numbers.
pub(crate) fn shard_stem(name: &str) -> Option<&str> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    [number, count].iter().all(|digits| digits.len() == 5 && digits.parse::<u32>().is_ok()).then_some(stem)
}

fn shard_name(stem: &str, index: usize, count: usize) -> String {
    format!("{stem}-{:05}-of-{count:05}.gguf", index + 1)
}

/// One file of each model, from the sorted names of a folder's files.
pub(crate) fn models_among(mut names: Vec<String>) -> Vec<String> {
    let is_companion = |name: &str| ["mmproj", "imatrix"].iter().any(|part| name.to_ascii_lowercase().contains(part));
    names.retain(|name| name.ends_with(".gguf") && !is_companion(name.rsplit('/').next().unwrap_or(name)));
    names.dedup_by(|a, b| shard_stem(a).is_some_and(|stem| shard_stem(b) == Some(stem)));
    names
}

/// The first shard's keys, with every shard's tensors.
fn join_shards(folder: &dyn Folder, name: &str, count: usize) -> Result<Header> {
    require!(count <= MAX_SHARDS, Unsupported, "{count} shards; the limit is {MAX_SHARDS}");
    let renamed = || error!(NotFound, "this is one of {count} shards, but is not named NAME-00001-of-{count:05}.gguf");
    let stem = shard_stem(name).ok_or_else(renamed)?;
    let read = |index: usize| {
        let name = shard_name(stem, index, count);
        let header = Header::read(&folder.shard(&name)?).map_err(|error| error.within(&name))?;
        let own = header.count("split.no")? == Some(index) && header.count("split.count")? == Some(count);
        require!(own, Malformed, "{name} says that it is another shard than its name does");
        Ok(header)
    };
    let mut shards = workers::run(|| (0..count).into_par_iter().map(read).collect::<Vec<_>>()).into_iter();
    let mut first = shards.next().expect("there are several shards")?;
    for shard in shards {
        let Header { tensors, files, .. } = shard?;
        first.tensors.extend(tensors);
        first.files.extend(files);
    }
    let found = first.tensors.len();
    let stated = first.count("split.tensors.count")?.unwrap_or(found);
    require!(found == stated, Malformed, "the shards hold {found} tensors, not {stated}; are they of one model?");
    Ok(first)
}

/// Where each tensor of one GGUF file begins, by its name.
pub fn gguf_tensor_offsets(path: &Path) -> Result<HashMap<String, u64>> {
    let file: Arc<dyn Data> = Arc::new(LocalFile::open(path)?);
    Ok(Header::read(&file)?.tensors.into_iter().map(|tensor| (tensor.name, tensor.offset)).collect())
}
