//! A folder of `config.json` and safetensors shards.

use std::collections::BTreeSet;
use std::sync::Arc;

use ::safetensors::tensor::Metadata;
use rayon::prelude::*;
use serde_json::Value;

use crate::config::Config;
use crate::error::{error, require};
use crate::family::UNKNOWN;
use crate::file::{Data, Folder, MAX_SHARDS};
use crate::intake::Intake;
use crate::quantization::{Quantization, SIDE_FILES};
use crate::tensor::{Kind, Tensor};
use crate::{Model, ModelOptions, Result, json};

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
    let shards = shards(folder, others)?;
    let read = |file: &Arc<dyn Data>| read_header(file).map_err(|error| error.within(file.name()));
    let tensors = shards.par_iter().map(read).collect::<Vec<_>>();
    let tensors = tensors.into_iter().collect::<Result<Vec<_>>>()?;
    let mut intake = Intake::of(outlines, config.family.unwrap_or(&UNKNOWN));
    intake.push_all(tensors.into_iter().flatten())?;
    let quantized = intake.quantized_layers().next().is_some();
    let quantization = Arc::new(if quantized { quantization(folder, &config)? } else { Quantization::default() });
    Model::from_plans(&config.architecture, intake.settle(|_| quantization.clone())?, shards)
}

fn shards(folder: &dyn Folder, others: &[String]) -> Result<Vec<Arc<dyn Data>>> {
    if let Some(single) = folder.find(SINGLE)? {
        return Ok(vec![single]);
    }
    let index = json::find(folder, INDEX)?;
    let names: BTreeSet<_> = match &index {
        Some(index) => {
            let files = index.get("weight_map").and_then(Value::as_object).map(|map| map.values().map(Value::as_str));
            files.and_then(Iterator::collect).ok_or_else(|| error!(Malformed, "{INDEX} has no valid weight_map"))?
        }
        None => others.iter().map(String::as_str).collect(),
    };
    require!(
        !names.is_empty(),
        NotFound,
        "there is no {SINGLE} or {INDEX}; finish the download, or name {CONFIG} itself for synthetic weights"
    );
    require!(names.len() <= MAX_SHARDS, Unsupported, "{} shards; the limit is {MAX_SHARDS}", names.len());
    names.into_par_iter().map(|name| folder.shard(name)).collect::<Vec<_>>().into_iter().collect()
}

/// Whether a file that starts like this is meant as safetensors: a small length, then a JSON object.
pub(crate) fn starts_a_file(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

fn read_header(file: &Arc<dyn Data>) -> Result<Vec<Tensor>> {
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

fn quantization(folder: &dyn Folder, config: &Config) -> Result<Quantization> {
    if let Some(own) = config.quantization() {
        return Quantization::new(own);
    }
    let side = SIDE_FILES.iter().find_map(|name| json::find(folder, name).transpose()).transpose()?;
    side.map_or(Ok(Quantization::default()), |side| Quantization::new(&side.into()))
}
