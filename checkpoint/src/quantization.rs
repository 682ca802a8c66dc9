//! What a quantization configuration says and tensors cannot. Formats follow from the tensors, so that rules of mixed
//! precision need no reading.

use serde_json::Value;

use crate::error::{error, require};
use crate::json::{self, values_under};
use crate::{ModelOptions, Result};

/// Files that hold the configuration where `config.json` does not.
pub(crate) const SIDE_FILES: [&str; 4] =
    ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"];

/// The layouts of a `qweight` tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    GptqV1(LessOne),
    GptqV2,
    Awq,
}

/// GPTQ's first format stores each zero point less one. Its writers differ over a zero point that then does not fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LessOne {
    /// AutoRound's zero points run from 1 to one past the largest code.
    InEachField,
    /// GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
    InEachWord,
    Unknown,
}

/// The types of Quark whose packing is known to be that of other writers. Its integers have an order of their own.
const QUARK_TYPES: [&str; 5] = ["fp4", "fp8_e4m3", "fp8_e5m2", "float16", "bfloat16"];
/// How the `data_type`s of AutoRound begin whose tensors say the rest. `mx_int` has the tensors of `mx_fp`.
const AUTO_ROUND_TYPES: [&str; 7] = ["int", "rtn_int", "mx_fp", "nv_fp", "fp", "float", "bf"];

#[derive(Debug, Default)]
pub(crate) struct Quantization {
    pub packing: Option<Packing>,
    /// No part of the configuration asks for zero points.
    pub symmetric: bool,
    /// Some part of it asks for act-order.
    pub act_order: bool,
    /// Every group size that it names, for rows and for columns.
    pub group_sizes: [Vec<usize>; 2],
    /// Every width that compressed-tensors' groups state.
    pub weight_bits: Vec<usize>,
    /// FP8 weights need no scale.
    pub bare_fp8: bool,
}

impl Quantization {
    pub fn new(config: &Value, options: &ModelOptions) -> Result<Self> {
        let text = |keys: &[&str]| keys.iter().find_map(|key| config.get(key)?.as_str()).map(str::to_ascii_lowercase);
        // Side files of the oldest exporters name no method.
        let implied = [("w_bit", "awq"), ("bits", "gptq")].into_iter().find(|(key, _)| config.get(key).is_some());
        let method = text(&["quant_method"]).unwrap_or_else(|| implied.map_or("modelopt", |(_, method)| method).into());
        let packing = match method.as_str() {
            "gptq" => Some(text(&["checkpoint_format", "format"]).unwrap_or(method.clone())),
            "awq" => Some(text(&["version", "format"]).unwrap_or("gemm".into())),
            "auto-round" | "auto_round" | "intel/auto-round" => {
                let format = text(&["packing_format", "backend"]).unwrap_or("gptq".into());
                let stores_less_one = format.contains("gptq") && !format.contains("gptqmodel");
                Some(
                    if format.contains("awq") {
                        "gemm"
                    } else if stores_less_one {
                        "gptq"
                    } else {
                        "gptq_v2"
                    }
                    .into(),
                )
            }
            "compressed-tensors" | "fp8" | "mxfp4" | "mxfp8" | "quark" => None,
            _ if method.starts_with("modelopt") => None,
            _ => return Err(error!(Unsupported, "ftgen does not read the quantization method {method:?}")),
        };
        let packing = match packing.as_deref() {
            None => None,
            Some("gptq") => Some(Packing::GptqV1(less_one(config, &method, options)?)),
            Some("gptq_v2") => Some(Packing::GptqV2),
            Some("gemm") => Some(Packing::Awq),
            Some(other) => return Err(error!(Unsupported, "ftgen does not read the {method} layout {other:?}")),
        };
        refuse_transforms(config, options)?;
        refuse_number_types(config, &method)?;
        let all = |keys: &[&str]| keys.iter().flat_map(|key| values_under(config, key)).collect::<Vec<_>>();
        let blocks = all(&["weight_block_size", "block_structure"]);
        let block_sizes = |axis: usize| blocks.iter().filter_map(move |block| json::count(block.get(axis)?));
        let groups = all(&["group_size", "q_group_size"]);
        Ok(Self {
            packing,
            symmetric: config.get("sym").is_some() && all(&["sym"]).iter().all(|flag| **flag == true),
            act_order: all(&["desc_act"]).iter().any(|flag| **flag == true),
            group_sizes: [
                block_sizes(0).collect(),
                block_sizes(1).chain(groups.into_iter().filter_map(json::count)).collect(),
            ],
            weight_bits: all(&["weights"]).iter().filter_map(|group| json::count(group.get("num_bits")?)).collect(),
            bare_fp8: false,
        })
    }

    /// For containers with no configuration, in which a tensor's type says all.
    pub fn implied() -> Self {
        Self { bare_fp8: true, ..Self::default() }
    }

    /// The size of the groups that cut `length` rows (axis 0) or columns (axis 1) into `count`; the last may be short.
    pub fn group_size(&self, axis: usize, length: usize, count: usize) -> Option<usize> {
        if count == 1 || count == length {
            return Some(length / count);
        }
        let fitting = |sizes: &[usize]| {
            let mut sizes: Vec<_> =
                sizes.iter().copied().filter(|&size| size > 0 && length.div_ceil(size) == count).collect();
            sizes.dedup();
            sizes
        };
        let mut sizes = fitting(&self.group_sizes[axis]);
        if sizes.is_empty() {
            let even = length.checked_div(count)?;
            sizes = fitting(&[even, even.next_power_of_two()]);
        }
        (sizes.len() == 1).then(|| sizes[0])
    }
}

fn less_one(config: &Value, method: &str, options: &ModelOptions) -> Result<LessOne> {
    let signature = config.get("meta").and_then(|meta| meta.get("quantizer")).map(Value::to_string).unwrap_or_default();
    let is_auto_round = method.contains("round") || config.get("autoround_version").is_some();
    Ok(match options.writer()? {
        Some("gptqmodel") => LessOne::InEachWord,
        Some("auto-round") => LessOne::InEachField,
        _ if signature.contains("gptqmodel") => LessOne::InEachWord,
        _ if is_auto_round => LessOne::InEachField,
        _ => LessOne::Unknown,
    })
}

/// Rotated weights are right only for rotated inputs, and only the configuration tells.
fn refuse_transforms(config: &Value, options: &ModelOptions) -> Result<()> {
    let is_online = |&(key, value): &(&str, &Value)| match key {
        // compressed-tensors folds its other transforms into the weights.
        "location" => value == "input" || value == "output",
        // Quark lists its algorithms.
        "name" => value == "rotation" || value == "quarot",
        _ => {
            ["rotation", "hadamard"].iter().any(|word| key.contains(word)) && (json::is_set(value) || value.is_object())
        }
    };
    match json::members(config).into_iter().filter(|(key, _)| !options.ignores(key)).find(is_online) {
        Some((key, _)) => Err(error!(
            Unsupported,
            "by its key {key:?}, the quantization rotates activations at run time, which ftgen does not"
        )),
        None => Ok(()),
    }
}

/// Refuses the codes that tensors would pass off as others.
fn refuse_number_types(config: &Value, method: &str) -> Result<()> {
    let names = |values: Vec<&Value>| {
        values.into_iter().filter_map(Value::as_str).map(str::to_ascii_lowercase).collect::<Vec<_>>()
    };
    for name in names(values_under(config, "data_type")) {
        let is_known = AUTO_ROUND_TYPES.iter().any(|start| name.starts_with(start));
        require!(is_known, Unsupported, "ftgen does not read weights of the data_type {name:?}");
    }
    for weight in values_under(config, "weight").into_iter().filter(|_| method == "quark") {
        for name in names(values_under(weight, "dtype")) {
            require!(
                QUARK_TYPES.contains(&name.as_str()),
                Unsupported,
                "ftgen does not read Quark's weights of the dtype {name:?}"
            );
        }
    }
    Ok(())
}
