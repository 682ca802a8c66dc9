//! Runs a split that was placed on a card on the host instead. It is slow, and serves one graph: the layer is placed
//! elsewhere in the next.

use crate::buffers::is_ours;
use crate::ggml::{FAILED, Graph, Node, Status, api};
use crate::guard;

/// Aligned for any of ggml's loads.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached through its address")] [u8; 64]);

/// Points each tensor in GPU memory at a copy on the host while `compute` runs, and then sends the results back.
pub fn on_host(graph: Graph, compute: impl FnOnce() -> Status) -> Status {
    let mut tensors: Vec<Node> = Vec::new();
    for node in graph.nodes().iter().filter(|node| !node.is_view()) {
        for tensor in node.sources.into_iter().flatten().chain([*node]) {
            let on_card = tensor.owner().buffer().is_some_and(|buffer| !buffer.is_host() && !is_ours(buffer.kind()));
            if on_card && !tensors.contains(&tensor) {
                tensors.push(tensor);
            }
        }
    }
    let mut copies: Vec<(Node, Vec<Line>)> = Vec::new();
    for owner in tensors.iter().map(|tensor| tensor.owner()) {
        if copies.iter().all(|(copied, _)| *copied != owner) {
            let mut copy = vec![Line([0; 64]); owner.bytes().div_ceil(64)];
            // SAFETY: the copy has room for the tensor.
            unsafe { (api().backend_tensor_get)(owner, copy.as_mut_ptr().cast(), 0, owner.bytes()) };
            copies.push((owner, copy));
        }
    }
    let mut on_host = |tensor: Node| {
        let (_, copy) = copies.iter_mut().find(|(owner, _)| *owner == tensor.owner()).expect("every owner is copied");
        copy.as_mut_ptr().cast::<u8>().wrapping_add(tensor.view_offset)
    };

    let on_card: Vec<_> = tensors.iter().map(|tensor| tensor.data.replace(on_host(tensor))).collect();
    let status = guard(FAILED, compute);
    tensors.iter().zip(on_card).for_each(|(tensor, address)| tensor.data.set(address));
    // Results may share their memory on the card, so they arrive in the order in which they were computed.
    for node in graph.nodes().iter().filter(|node| !node.is_view() && tensors.contains(node)) {
        // SAFETY: the copy holds the whole of the node's owner.
        unsafe { (api().backend_tensor_set)(node, on_host(node), 0, node.bytes()) };
    }
    status
}
