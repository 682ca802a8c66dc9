//! How a kernel walks through a tile, and what it prefetches on the way.

use ftgen_formats::{BLOCK, BlockLayout, GRANULE, LINE_BYTES, TILE_ROWS};
use serde::Serialize;

pub const GRANULES: usize = BLOCK / GRANULE;

/// A vector that is narrower than a tile passes over each block several times.
#[derive(Serialize)]
pub struct Walk {
    block_bytes: usize,
    /// How far each prefetch stream advances in one pass over a whole block.
    pass_advance: usize,
    #[serde(skip)]
    streams: usize,
}

/// A cache line, from a stream's cursor.
#[derive(Serialize)]
pub struct Prefetch {
    stream: usize,
    offset: usize,
}

impl Prefetch {
    /// The n-th line, where the streams take turns.
    pub fn new(line: usize, streams: usize) -> Self {
        Self { stream: line % streams, offset: line / streams * LINE_BYTES }
    }
}

impl Walk {
    pub fn new(layout: &BlockLayout, lanes: usize, streams: usize) -> Self {
        let block_bytes = layout.stride();
        let pass_advance = block_bytes.div_ceil(TILE_ROWS / lanes * streams);
        Self { block_bytes, pass_advance, streams }
    }

    /// The lines that this many granules of a pass prefetch, dealt evenly into `shares`.
    pub fn prefetches(&self, granules: usize, shares: usize) -> Vec<Vec<Prefetch>> {
        let lines = (self.pass_advance * granules).div_ceil(GRANULES * LINE_BYTES) * self.streams;
        let line = |line| Prefetch::new(line, self.streams);
        let bound = |share: usize| (share * lines).div_ceil(shares);
        (0..shares).map(|share| (bound(share)..bound(share + 1)).map(line).collect()).collect()
    }
}
