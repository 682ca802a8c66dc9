//! Whether ggml's threads spin between its splits. A pool of ours on the same cores then makes decoding slower than
//! stock's, and sending each side to sleep for the other can be slower still. So we then take turns on ggml's threads.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::cpu_backend::without_pool;
use crate::ggml::{Backend, Graph, Node, Status, layout};
use crate::hook::Hook;
use crate::{card, options};

static TEAM_IS_BUSY: AtomicBool = AtomicBool::new(false);
static COMPUTE: Hook<extern "C" fn(Backend, Graph) -> Status> = Hook::new();

pub fn team_is_busy() -> bool {
    TEAM_IS_BUSY.load(Ordering::Relaxed)
}

/// ggml's threads are about to do something that comes with every token.
pub fn notice_work() {
    TEAM_IS_BUSY.store(true, Ordering::Relaxed);
}

/// The last model has been unloaded.
pub fn forget() {
    TEAM_IS_BUSY.store(false, Ordering::Relaxed);
}

/// Has us see each split of a context's CPU backend, if there is a card to serve.
pub fn watch(cpu: Backend) {
    if card::all().is_empty() {
        return;
    }
    // SAFETY: a backend begins with its table, and every CPU backend has the same function in this place.
    unsafe { COMPUTE.install(cpu.0, layout().compute(), compute_on_cpu) }
}

extern "C" fn compute_on_cpu(cpu: Backend, split: Graph) -> Status {
    let compute = || COMPUTE.original()(cpu, split);
    if team_is_busy() {
        return compute();
    }
    let mut work = split.nodes().iter().copied().filter(|node| !node.is_idle());
    // One thread looks a few embeddings up, but without OpenMP ggml would wake its whole pool for that.
    let is_small_look_up = |node: Node| node.operator() == "GET_ROWS" && node.shape[1] <= options().max_decode_tokens;
    if work.clone().all(is_small_look_up) {
        return without_pool(cpu, compute);
    }
    // A prompt's look-up and its share of the experts, which is a custom node, do not come with every token.
    if work.any(|node| !matches!(node.operator(), "GET_ROWS" | "CUSTOM")) {
        notice_work();
    }
    compute()
}
