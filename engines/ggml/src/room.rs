//! How much of a card's memory ftgen may take.
//!
//! By default llama.cpp fills a card to within 1 GiB. It needs some of that later, for cuBLAS and for ggml-cuda's pool,
//! which grows with batches and contexts, and it aborts if the memory is gone by then.

use ftgen::{Error, Options, Result};
use ftgen_core::Size;
use ftgen_runtime::gpu::prefill::Streamer;

use crate::card::Card;
use crate::options;

/// What the cache leaves free.
const RESERVE_BYTES: usize = 1 << 30;
/// A card with less is left to llama.cpp, which has been seen to take 200 MiB more after its warm-up.
const LEAST_FREE_BYTES: usize = 640 << 20;
/// Runs a batch of 2,048 tokens of most models as one chunk.
const WORKSPACE_BYTES: usize = 512 << 20;

/// Sizes the buffers for prompts, so that together they take under a quarter of what is free on any of the cards.
pub fn size_buffers(options: &mut Options, cards: &[&Card]) -> Result<()> {
    let mut free = usize::MAX;
    for card in cards {
        free = free.min(card.lane()?.stream.device().free_bytes()?);
    }
    if free < LEAST_FREE_BYTES {
        let left = Size(free as u64);
        return Err(Error::Memory(format!("llama.cpp has left only {left} of its memory; give it --cpu-moe")));
    }
    options.workspace_bytes.get_or_insert(WORKSPACE_BYTES.min(free / 8));
    options.staging_bytes = Streamer::STAGING_BYTES.min(free / 16);
    Ok(())
}

pub fn for_cache(free_bytes: usize) -> usize {
    free_bytes.saturating_sub(options().reserve_bytes.unwrap_or(RESERVE_BYTES))
}
