//! Keeps llama.cpp's `--fit` from dividing a layer between a card and the host.
//!
//! Its last try moves the next layer's router to the host, with some of its matrices, to fill the card to the brim. ggml's
//! threads would then work in every token, and the host would wait for each of our layers (see [`crate::rivals`]).
//! `--fit` tries each placement in a dry run, which has no data, and keeps it if the buffers fit. So in that dry run a
//! card's device claims the layer's products, and says that their results do not fit.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::ggml::Node;
use crate::{lock, router};

/// More than any card has. The sums of a few such sizes are still far from overflowing.
const TOO_MANY_BYTES: usize = 1 << 44;

/// The names of the weights that a dry run has had in an undivided layer.
static SEEN_UNDIVIDED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Whether `--fit` has divided the layer of a dry run's product, whose input comes from a card. A layer that the user
/// has divided is so in every dry run. Refusing that would only make `--fit` shorten the context.
pub fn has_divided(weights: Node, ids: Node) -> bool {
    let mut undivided = lock(&SEEN_UNDIVIDED);
    if router::is_on_host(ids) {
        return undivided.contains(weights.name());
    }
    undivided.insert(weights.name().to_owned());
    false
}

/// The size that a card gives for the result of a product that it has claimed in a dry run.
pub fn pretended_bytes(tensor: Node) -> Option<usize> {
    tensor.operand("MUL_MAT_ID", 0).filter(|weights| weights.data.get().is_null()).map(|_| TOO_MANY_BYTES)
}
