//! Finds a layer's router in llama.cpp's graph, with which the runtime looks ahead.

use ftgen::MemoryTensor;

use crate::card::Card;
use crate::ggml::{Buffer, Node, api};

/// Further than any family's ids lie from its router's product, by way of its groups of experts.
const MOST_STEPS_BACK: usize = 16;

/// Copies of the weights of the router that gives these ids.
pub fn tensors(ids: Node, card: Option<&Card>) -> Vec<MemoryTensor> {
    weights(ids)
        .filter(|&(node, buffer)| is_readable(buffer, card) && node.is_contiguous())
        .map(|(node, _)| copy(node))
        .collect()
}

pub fn is_on_host(ids: Node) -> bool {
    weights(ids).any(|(_, buffer)| buffer.is_host())
}

/// The router's weights that the ids follow from, back to the first product.
fn weights(ids: Node) -> impl Iterator<Item = (Node, Buffer)> {
    let (mut seen, mut latest) = (vec![ids], 0..1);
    for _ in 0..MOST_STEPS_BACK {
        for index in latest.clone() {
            let node = seen[index];
            let sources = &node.sources[..if node.operator() == "MUL_MAT" { 1 } else { node.sources.len() }];
            for &source in sources.iter().flatten() {
                if !seen.contains(&source) {
                    seen.push(source);
                }
            }
        }
        latest = latest.end..seen.len();
    }
    let is_router_s = |node: &Node| node.name().contains("ffn_gate_inp") || node.name().contains("exp_probs_b");
    let named = seen.into_iter().filter(|node| node.viewed.is_none()).filter(is_router_s);
    named.filter_map(|node| Some((node, node.buffer().filter(|buffer| buffer.holds_weights())?)))
}

/// The CPU's repacking buffers cannot give their tensors back.
fn is_readable(buffer: Buffer, card: Option<&Card>) -> bool {
    let is_on_card = card.is_some_and(|card| (api().backend_buft_get_device)(buffer.kind()) == Some(card.ggml_device));
    buffer.is_host() || is_on_card
}

fn copy(node: Node) -> MemoryTensor {
    let mut bytes = vec![0; node.bytes()];
    // SAFETY: the tensor and the vector both have so many bytes.
    unsafe { (api().backend_tensor_get)(node, bytes.as_mut_ptr(), 0, bytes.len()) };
    let [columns, rows, ..] = node.shape;
    let shape = if node.name().ends_with(".weight") { vec![rows, columns] } else { vec![columns] };
    MemoryTensor::new(node.name(), node.kind(), &shape, bytes)
}
