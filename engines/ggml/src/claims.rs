//! Answers ggml's question of whether a device supports a node.
//!
//! The loader asks it of a made-up node for each weight, to place the weight. The scheduler asks it of each real node, and
//! gives a device each run of nodes that it claims as one split. A node's users cannot be seen from it, so we claim what
//! may be part of a block, and [`crate::block`] then judges the whole split.

use ftgen::LayerConfig;
use ftgen_formats::{Format, Restorer};

use crate::block::{repeated_scale, summed};
use crate::buffers::{is_expert_tensor, is_ours, is_sealed};
use crate::card::{self, Card};
use crate::ggml::{DeviceKind, Node, api};
use crate::layers::{self, Standing};
use crate::{fit, report};

/// Further than any family's last weight before its experts.
const MOST_STEPS_BACK: usize = 32;

/// `card` is the device's, unless it is the one on the host.
pub fn supports(card: Option<&Card>, node: Node) -> bool {
    let weights = node.operand("MUL_MAT_ID", 0).or(node.operand("ADD_ID", 1));
    if let Some(weights) =
        weights.filter(|weights| weights.buffer().is_some_and(|buffer| is_ours(buffer.kind()) && buffer.is_stand_in()))
    {
        return card.is_none() && wants(weights);
    }
    // A stand-in in our buffer type means that another model is about to be placed.
    if node.sources[0]
        .and_then(|source| source.buffer())
        .is_some_and(|buffer| is_ours(buffer.kind()) && buffer.is_stand_in())
    {
        layers::make_room_on_cards();
    }
    if node.is_view() {
        return node.owner().buffer().is_some_and(|buffer| is_ours(buffer.kind()));
    }
    // These follow their product, whose device the scheduler tries first.
    if repeated_scale(node.operand("GET_ROWS", 0).unwrap_or(node)).is_some() {
        return true;
    }
    let Some(product) = product_behind(summed(node).map_or(node, |(rows, _)| rows)) else { return false };
    let [Some(weights), Some(input), Some(ids), ..] = product.sources else { return false };
    let dense = dense_device(input);
    let follows_this_card = matches!((&dense, card), (Dense::Card(own), Some(card)) if std::ptr::eq(*own, card));
    // The dry runs of `--fit` have no data. They must find the room that ggml needs for a layer that is left to it.
    if weights.data.get().is_null() {
        return follows_this_card && node == product && fit::refuses(weights, ids);
    }
    match (layers::standing(weights), dense) {
        // Others would have to copy sealed weights at every step.
        (Standing::Declined { may_be_repacked }, _) => {
            card.is_none() && node == product && (is_sealed(weights) || may_be_repacked)
        }
        (Standing::Open, Dense::Card(_)) => follows_this_card,
        (Standing::OnHost { faster_up_to_tokens }, Dense::Card(_) | Dense::OtherGpu)
            if product.shape[2] > faster_up_to_tokens =>
        {
            if is_sealed(weights) {
                report::note(
                    "long prompts may be faster if the model is mapped, since the GPU can then take them".into(),
                );
            }
            card.is_none() && is_sealed(weights)
        }
        _ => card.is_none(),
    }
}

/// Whether the loader should give us a weight.
fn wants(weights: Node) -> bool {
    if !is_expert_tensor(weights) {
        return false;
    }
    if !weights.name().ends_with(".weight") {
        return weights.kind() == "f32";
    }
    // Its records could not stand in for llama.cpp's copy.
    if Format::named(weights.kind()).is_ok_and(|format| !Restorer::knows(&format)) {
        report::decline(weights.name(), &format!("{} would take more memory in ftgen", weights.kind()));
        return false;
    }
    let [columns, rows, experts, _] = weights.shape;
    let verdict = LayerConfig::new(columns, rows, experts, 1).supports(weights.kind());
    verdict.inspect_err(|error| report::decline(weights.name(), &error.to_string())).is_ok()
}

/// The product of our weights that a node is, or is a function of, row by row.
fn product_behind(mut node: Node) -> Option<Node> {
    loop {
        match node.operator() {
            "MUL_MAT_ID" => return is_expert_tensor(node.sources[0]?).then_some(node),
            "VIEW" | "ADD_ID" | "MUL" | "CLAMP" | "SILU" | "RELU" | "SQR" | "SCALE" | "TANH" | "SIGMOID" => {}
            "ABS" | "POOL_1D" | "LOG" | "CEIL" | "EXP" | "DIV" => {}
            "SWIGLU" | "GEGLU" | "REGLU" | "SWIGLU_OAI" | "SWIGLU_CLAMP" => {}
            _ => return None,
        }
        node = node.sources[0]?;
    }
}

/// Where the rest of a layer runs.
enum Dense {
    Host,
    Card(&'static Card),
    OtherGpu,
}

/// By the last dense weight that a block's input has met.
fn dense_device(input: Node) -> Dense {
    let before = |node: &Node| node.operand("MUL_MAT_ID", 1).or(node.sources[0]);
    let path = std::iter::successors(Some(input), before).take(MOST_STEPS_BACK);
    let mut buffers = path.flat_map(|node| node.sources.into_iter().flatten()).filter_map(|source| source.buffer());
    let Some(buffer) = buffers.find(|buffer| buffer.holds_weights() && !is_ours(buffer.kind())) else {
        return Dense::Host;
    };
    let device = (api().backend_buft_get_device)(buffer.kind());
    match card::all().iter().find(|card| Some(card.ggml_device) == device) {
        _ if buffer.is_host() || device == (api().backend_dev_by_type)(DeviceKind::Cpu) => Dense::Host,
        Some(card) => Dense::Card(card),
        None => Dense::OtherGpu,
    }
}
