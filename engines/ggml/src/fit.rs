//! Keeps llama.cpp's `--fit` from dividing a layer between a card and the host.
//!
//! Its last try moves the next layer's router to the host, with some of its matrices, to fill the card to the brim. ggml's
//! threads would then work in every token, and the host would wait for each of our layers (see [`crate::rivals`]).
//! `--fit` tries each placement in a dry run, which has no data, and keeps it if the buffers fit. So in that dry run a
//! card's device claims the layer's products, and says that their results do not fit.
//!
//! The whole layer then stays on the host. Where that would add over a tenth to the host's memory, `--fit` has its way.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::ggml::{Node, layer_number};
use crate::{lock, router};

/// More than any card has. The sums of a few such sizes are still far from overflowing.
const TOO_MANY_BYTES: usize = 1 << 44;

/// `--fit` moves up to two thirds of a layer to the card. That and our own memory are under a tenth of the peak, if the
/// host has this many layers and these bytes more.
const LEAST_HOST_LAYERS: usize = 8;
const SPARE_BYTES: usize = 256 << 20;

/// How the user asks llama.cpp not to map the model. Dry runs never map it, so they cannot tell.
const LOADING_FLAGS: [&str; 5] = ["--load-mode", "-lm", "--no-mmap", "--direct-io", "-dio"];
const LOADING_VARIABLES: [&str; 4] = ["LLAMA_ARG_LOAD_MODE", "LLAMA_ARG_MMAP", "LLAMA_ARG_NO_MMAP", "LLAMA_ARG_DIO"];

/// The bytes of the weights that a dry run has had in an undivided layer, by their names.
static SEEN_UNDIVIDED: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// Whether to refuse a dry run's product, whose input comes from a card, because `--fit` has divided its layer. A layer
/// that the user has divided is so in every dry run. Refusing that would only make `--fit` shorten the context.
pub fn refuses(weights: Node, ids: Node) -> bool {
    let mut undivided = lock(&SEEN_UNDIVIDED);
    if !router::is_on_host(ids) {
        undivided.insert(weights.name().to_owned(), weights.bytes());
        return false;
    }
    // The up matrix is the first that `--fit` gives to the card.
    let saves_nothing = weights.name().contains(".ffn_up_exps") || is_surely_mapped();
    undivided.contains_key(weights.name()) && (saves_nothing || is_small_share(weights, &undivided))
}

/// The peak then has the whole file, wherever the layers go.
fn is_surely_mapped() -> bool {
    let is_flag = |argument: String| LOADING_FLAGS.contains(&argument.replace('_', "-").as_str());
    !std::env::args_os().flat_map(|argument| argument.into_string()).any(is_flag)
        && LOADING_VARIABLES.iter().all(|name| std::env::var_os(name).is_none())
}

/// The layers after the divided one stay on the host.
fn is_small_share(weights: Node, all: &BTreeMap<String, usize>) -> bool {
    let divided = layer_number(weights.name());
    let (mut in_layer, mut on_host) = (0, 0);
    for (name, bytes) in all.iter().filter(|(name, _)| layer_number(name) >= divided) {
        on_host += bytes;
        in_layer += if layer_number(name) == divided { *bytes } else { 0 };
    }
    on_host >= LEAST_HOST_LAYERS * in_layer + SPARE_BYTES
}

/// The size that a card gives for the result of a product that it has claimed in a dry run.
pub fn pretended_bytes(tensor: Node) -> Option<usize> {
    tensor.operand("MUL_MAT_ID", 0).filter(|weights| weights.data.get().is_null()).map(|_| TOO_MANY_BYTES)
}
