//! How matrices are cut into pieces, and how a kernel's warps and shared memory are laid out.

use ftgen_core::abi::decode::Shape;
use serde::Serialize;

use super::matrix::{GRANULES, Matrix};

const WARP: usize = 32;
/// A warp's lanes hold this many tiles.
pub const WARP_TILES: usize = 4;
/// What L2 serves at a time, and a row of shared memory's banks.
pub const CACHE_LINE: usize = 128;

/// A matrix whose blocks are cut into the pieces that a warp copies at a time.
#[derive(Clone, Serialize)]
pub struct PiecedMatrix {
    name: String,
    matrix: &'static str,
    pub blocks: usize,
    /// In a block.
    pieces: usize,
    /// In a piece.
    pub granules: usize,
    /// The room for a piece of a tile in shared memory.
    slot_bytes: usize,
    /// The furthest into a cache line that such a piece starts.
    most_skew: usize,
    /// The size of the template's `Column`: one plane of a piece's input.
    column_bytes: usize,
    /// Where its quantized input lies among those of its list.
    input_offset: usize,
    grid_bytes: usize,
}

impl PiecedMatrix {
    /// Cuts matrices into pieces of about this many words a row. Also returns the bytes of an input to all of them.
    pub fn all(prefix: &str, matrices: &[Matrix], words: usize, planes: usize) -> (Vec<Self>, usize) {
        let (mut cuts, mut input_offset) = (Vec::new(), 0);
        for &Matrix { name: matrix, ref layout, tile_stride, input_words, grid_bytes, .. } in matrices {
            // A codebook's codes need the header, in places that only straight-line code knows.
            let granules = if grid_bytes > 0 { GRANULES } else { words / layout.spec.format.codes.words() };
            let granules: usize = 1 << granules.clamp(1, GRANULES).ilog2();
            let (name, blocks, pieces) = (format!("{prefix}{matrix}"), layout.blocks(), GRANULES / granules);
            let piece_bytes = layout.block.bytes(granules);
            let code_bytes = piece_bytes - layout.block.codes_offset;
            // A piece starts at a sum of multiples of these, so it is as aligned as the least aligned of them.
            let steps = layout.first_tile | tile_stride | layout.block.stride() | code_bytes | CACHE_LINE;
            let most_skew = CACHE_LINE - (1 << steps.trailing_zeros());
            let slot_bytes = (most_skew + piece_bytes).next_multiple_of(CACHE_LINE);
            let column_bytes = 16 * ((granules * input_words).div_ceil(4) | 1);
            cuts.push(Self {
                name,
                matrix,
                blocks,
                pieces,
                granules,
                slot_bytes,
                most_skew,
                column_bytes,
                input_offset,
                grid_bytes,
            });
            input_offset += blocks * pieces * planes * column_bytes;
        }
        (cuts, input_offset)
    }
}

/// How a kernel's block is made of warps, and what shared memory each has.
#[derive(Serialize)]
pub struct BlockPlan {
    name: String,
    tokens: usize,
    teams: usize,
    /// Warps in a team.
    split: usize,
    stages: usize,
    /// Blocks that a multiprocessor's registers must hold.
    resident: usize,
    result_bytes: usize,
    warp_bytes: usize,
    early: bool,
}

/// What a kernel multiplies, and the block that it would like.
pub struct WantedBlock<'a> {
    pub cuts: &'a [PiecedMatrix],
    pub planes: usize,
    pub tokens: usize,
    /// Inputs that are copied with each piece. With none, a warp quantizes a block of its own.
    pub copies: usize,
    pub teams: usize,
    pub warps: usize,
    pub stages: usize,
    /// Warps that a multiprocessor's registers must hold.
    pub resident_warps: usize,
    /// Whether a piece is decoded before its inputs are awaited.
    pub early: bool,
}

impl WantedBlock<'_> {
    pub fn within(&self, shared_bytes: usize, name: String) -> BlockPlan {
        let Self { early, tokens, cuts, planes, copies, .. } = *self;
        let room = shared_bytes - cuts.iter().map(|cut| cut.grid_bytes).sum::<usize>();
        let result_bytes = tokens * planes * WARP * size_of::<[f32; 2]>();
        let bytes = |stages: usize| {
            let own =
                |cut: &PiecedMatrix| if copies == 0 { tokens * cut.pieces * planes * cut.column_bytes } else { 0 };
            let stage = |cut: &PiecedMatrix| WARP_TILES * cut.slot_bytes + copies * planes * cut.column_bytes;
            let lines = |bytes: usize| bytes.next_multiple_of(CACHE_LINE);
            cuts.iter().map(|cut| lines(result_bytes + own(cut)) + stages * lines(stage(cut))).fold(0, usize::max)
        };
        let warps = self.warps.min(room / bytes(1));
        let (teams, blocks) = (self.teams.min(warps), cuts[0].blocks);
        // No more rounds than these warps need, and no more warps than those rounds need.
        let rounds = blocks.div_ceil(warps / teams);
        let split = blocks.div_ceil(rounds);
        let pieces = rounds * cuts.iter().map(|cut| cut.pieces).fold(1, usize::max);
        let fits = |&stages: &usize| teams * split * bytes(stages) <= room;
        let stages = (1..=self.stages.min(pieces)).rfind(fits).unwrap_or(1);
        let resident = (self.resident_warps / (teams * split)).clamp(1, 16);
        BlockPlan { name, teams, split, stages, resident, result_bytes, warp_bytes: bytes(stages), early, tokens }
    }
}

impl BlockPlan {
    pub fn launch(&self, blocks: usize) -> Shape {
        let warps = self.teams * self.split;
        Shape { blocks: blocks as u32, threads: (warps * WARP) as u32, shared_bytes: (warps * self.warp_bytes) as u32 }
    }
}
