//! What a quantization configuration says and tensors cannot. Formats follow from the tensors, so that rules of mixed
//! precision need no reading.

use serde_json::Value;

use crate::Result;
use crate::error::{error, require};
use crate::json::{self, values_under};

/// Files that hold the configuration where `config.json` does not.
pub(crate) const SIDE_FILES: [&str; 4] =
    ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"];

/// The layouts of a `qweight` tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    /// Stores each zero point less one.
    GptqV1,
    GptqV2,
    Awq,
}

#[derive(Debug, Default)]
pub(crate) struct Quantization {
    pub packing: Option<Packing>,
    /// No part of the configuration asks for zero points.
    pub symmetric: bool,
    /// Some part of it asks for act-order.
    pub act_order: bool,
    /// Every group size that it names, for rows and for columns.
    pub group_sizes: [Vec<usize>; 2],
    /// FP8 weights need no scale.
    pub bare_fp8: bool,
}

impl Quantization {
    pub fn new(config: &Value) -> Result<Self> {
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
            "compressed-tensors" | "modelopt" | "fp8" | "mxfp4" | "mxfp8" => None,
            _ => return Err(error!(Unsupported, "ftgen does not read the quantization method {method:?}")),
        };
        let packing = match packing.as_deref() {
            None => None,
            Some("gptq") => Some(Packing::GptqV1),
            Some("gptq_v2") => Some(Packing::GptqV2),
            Some("gemm") => Some(Packing::Awq),
            Some(other) => return Err(error!(Unsupported, "ftgen does not read the {method} layout {other:?}")),
        };
        refuse_transforms(config)?;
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

/// Rotated weights are right only for rotated inputs, and only the configuration tells.
fn refuse_transforms(config: &Value) -> Result<()> {
    let locations = config.get("transform_config").map(|transforms| values_under(transforms, "location"));
    let online = locations.unwrap_or_default().iter().any(|location| *location == "input" || *location == "output");
    let rotated =
        ["rotation_config", "hadamard_config"].iter().any(|key| config.get(key).is_some_and(|set| !set.is_null()));
    require!(
        !online && !rotated,
        Unsupported,
        "the quantization rotates activations at run time, which ftgen does not"
    );
    Ok(())
}
