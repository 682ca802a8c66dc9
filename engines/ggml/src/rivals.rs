//! Whether ggml's threads spin between its splits. A pool of ours on the same cores then makes decoding slower than
//! stock's. An OpenMP team spins only if it works for every token. ggml's own pool always does, since even the look-up
//! of a token's embedding wakes all of it.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::buffers::is_expert_tensor;
use crate::ggml::Node;
use crate::layers::{self, Standing};
use crate::team;

static TEAM_IS_BUSY: AtomicBool = AtomicBool::new(false);

pub fn team_is_busy() -> bool {
    team::openmp().is_none() || TEAM_IS_BUSY.load(Ordering::Relaxed)
}

/// The scheduler asks us about every node that has weights or a KV cache in host memory.
pub fn notice(node: Node) {
    // The dry runs of `--fit` have no data, and try placements that are not used.
    let on_host = |tensor: Node| !tensor.data.get().is_null() && tensor.buffer().is_some_and(|own| own.is_host());
    let is_ggmls = |weights: Node| match is_expert_tensor(weights) {
        true => matches!(layers::standing(weights), Standing::Declined { .. }),
        false => on_host(weights) && weights.buffer().is_some_and(|own| own.holds_weights()),
    };
    let weights = node.operand("MUL_MAT", 0).or(node.operand("MUL_MAT_ID", 0));
    let attends = node.owner().name().starts_with("cache_") && on_host(node.owner());
    if attends || weights.is_some_and(is_ggmls) {
        TEAM_IS_BUSY.store(true, Ordering::Relaxed);
    }
}

/// The last model has been unloaded.
pub fn forget() {
    TEAM_IS_BUSY.store(false, Ordering::Relaxed);
}
