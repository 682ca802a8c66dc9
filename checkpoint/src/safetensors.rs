//! A folder of `config.json` and safetensors shards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ::safetensors::tensor::Metadata;
use ftgen_core::workers;
use rayon::prelude::*;

use crate::config::Config;
use crate::error::{error, require};
use crate::file::{Data, Folder, MAX_SHARDS};
use crate::intake::Intake;
use crate::quantization::{Quantization, SIDE_FILES};
use crate::stored::Stored;
use crate::tensor::{Kind, Tensor};
use crate::{Model, ModelOptions, Result, adapter, json};

pub(crate) const CONFIG: &str = "config.json";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// `others` are the folder's safetensors files, for checkpoints that have neither of the usual names.
pub(crate) fn open(folder: &dyn Folder, others: &[String], options: &ModelOptions) -> Result<Model> {
    let config = json::find(folder, CONFIG)?.ok_or_else(|| error!(NotFound, "there is no {CONFIG}"))?;
    let config = Config::new(config)?;
    let outlines = config.outlines(options)?;
    // As in transformers, a single file comes before an index.
    let single = folder.find(SINGLE)?;
    let weight_map = if single.is_some() { None } else { weight_map(folder)? };
    let names: BTreeSet<_> = match &weight_map {
        _ if single.is_some() => [SINGLE].into(),
        Some(map) => map.values().map(String::as_str).collect(),
        None => others.iter().map(String::as_str).filter(|name| *name != adapter::WEIGHTS).collect(),
    };
    require!(
        !names.is_empty(),
        NotFound,
        "there is no {SINGLE} or {INDEX}; finish the download, or name {CONFIG} itself for synthetic weights"
    );
    require!(names.len() <= MAX_SHARDS, Unsupported, "{} shards; the limit is {MAX_SHARDS}", names.len());
    let read = |name: &str| {
        let file = single.clone().map_or_else(|| folder.shard(name), Ok)?;
        let mut tensors = read_header(&file).map_err(|error| error.within(name))?;
        // A shard that was taken over from another model may hold tensors that the index gives to no one, or to others.
        tensors.retain(|tensor| {
            weight_map.as_ref().is_none_or(|map| map.get(&tensor.name).is_some_and(|own| own == name))
        });
        Ok((file, tensors))
    };
    let headers = workers::run(|| names.into_par_iter().map(read).collect::<Vec<_>>());
    let (shards, tensors): (Vec<_>, Vec<_>) = headers.into_iter().collect::<Result<_>>()?;
    let tensors: Vec<Tensor> = tensors.into_iter().flatten().collect();

    let mut intake = Intake::of(outlines, config.family().arrangement);
    intake.stated = config.stated();
    if let Some(map) = weight_map.filter(|map| map.len() > tensors.len()) {
        let present: BTreeSet<_> = tensors.iter().map(|tensor| &tensor.name).collect();
        for (name, shard) in map.iter().filter(|(name, _)| !present.contains(name)) {
            require!(
                intake.place_of(name)?.is_none(),
                NotFound,
                "a tensor is missing: {INDEX} puts {name:?} in {shard:?}, which lacks it"
            );
        }
    }
    let model =
        Stored { config: &config, intake, tensors, shards }.open(options, || quantization(folder, &config, options))?;
    if options.adapter.is_none() {
        adapter::refuse_one_in(folder)?;
    }
    Ok(model)
}

/// Each tensor's shard.
fn weight_map(folder: &dyn Folder) -> Result<Option<BTreeMap<String, String>>> {
    let Some(mut index) = json::find(folder, INDEX)? else { return Ok(None) };
    let map = serde_json::from_value(index.remove("weight_map").unwrap_or_default());
    map.map(Some).map_err(|_| error!(Malformed, "{INDEX} has no valid weight_map"))
}

/// Whether a file that starts like this is meant as safetensors: a small length, then a JSON object.
pub(crate) fn starts_a_file(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub(crate) fn read_header(file: &Arc<dyn Data>) -> Result<Vec<Tensor>> {
    let head = file.head(64)?;
    let blank = if head.iter().all(|&byte| byte == 0) { "; is its download unfinished?" } else { "" };
    file.require_len(9)?;
    require!(starts_a_file(&head), Malformed, "this is not a safetensors file{blank}");
    let length = u64::from_le_bytes(head.as_chunks().0[0]);
    require!(length <= MAX_HEADER_BYTES, Unsupported, "a header of {length} bytes; the limit is {MAX_HEADER_BYTES}");
    let start = 8 + length;
    file.require_len(start)?;
    // Parsing checks that the tensors tile the data, and that their sizes fit their shapes.
    let header: Metadata = serde_json::from_slice(&file.read(8, length as usize)?)
        .map_err(|cause| error!(Malformed, "the safetensors header is invalid: {cause}"))?;
    file.require_len(start.saturating_add(header.data_len() as u64))?;
    let tensor = |name: String| {
        let info = header.info(&name).expect("a listed tensor");
        let (kind, (first, end)) = (Kind::named(&info.dtype.to_string()), info.data_offsets);
        Tensor {
            name,
            kind,
            shape: info.shape.clone(),
            file: file.clone(),
            offset: start + first as u64,
            bytes: end - first,
        }
    };
    Ok(header.offset_keys().into_iter().map(tensor).collect())
}

fn quantization(folder: &dyn Folder, config: &Config, options: &ModelOptions) -> Result<Quantization> {
    if let Some(own) = config.quantization() {
        return Quantization::new(own, options);
    }
    let side = SIDE_FILES.iter().find_map(|name| json::find(folder, name).transpose()).transpose()?;
    side.map_or(Ok(Quantization::default()), |side| Quantization::new(&side.into(), options))
}
