//! How a block of the grouped product is shaped, for experts with many rows and with few.

use ftgen_core::abi::prefill::Operand;
use ftgen_core::target::MatrixUnit;
use serde_json::{Value, json};

use super::pass::Product;

/// The most that leaves registers for two blocks on a multiprocessor.
const LOW_HEIGHT: usize = 48;
/// With fewer stages, copying and multiplying hardly overlap.
const ENOUGH_STAGES: usize = 3;
/// The shared memory that each block costs beyond its own.
const BLOCK_OVERHEAD: usize = 1024;

/// A block's geometry, which all passes share.
#[derive(Clone, Copy)]
pub struct Shape {
    pub unit: MatrixUnit,
    /// Warps that multiply, each 32 weight rows.
    pub warps: usize,
    /// The most rows of activations.
    pub height: usize,
    pub planes: usize,
    pub operand: Operand,
    /// The blocks on a multiprocessor, and the shared memory that each may have.
    pub blocks: usize,
    pub shared_bytes: usize,
    pub is_low: bool,
}

impl Shape {
    /// The tallest tile, up to this one, that leaves every pass enough stages.
    pub fn fit(self, passes: &[Product]) -> Self {
        let with_stages = |stages| {
            let mut shapes =
                (self.height.min(32)..=self.height).rev().step_by(16).map(|height| Self { height, ..self });
            shapes.find(|shape| shape.has_stages(passes, stages))
        };
        let wanted = if self.shared_bytes > 128 << 10 { ENOUGH_STAGES } else { 2 };
        (1..=wanted).rev().find_map(with_stages).expect("one stage of the widest format fits 64 KiB")
    }

    /// The shape for experts with few rows, whose time goes into expanding weights and waiting for them. What its
    /// tiles leave of the shared memory goes to more stages, or on Hopper to a second block.
    pub fn low(self, passes: &[Product]) -> Option<Self> {
        let alone = Self { height: LOW_HEIGHT, is_low: true, ..self };
        let paired = Self { blocks: 2, shared_bytes: (self.shared_bytes - BLOCK_OVERHEAD) / 2, ..alone };
        let may_pair = self.unit == MatrixUnit::Warpgroup && paired.has_stages(passes, ENOUGH_STAGES);
        (self.unit >= MatrixUnit::Warp && self.height > LOW_HEIGHT).then_some(if may_pair { paired } else { alone })
    }

    fn has_stages(self, passes: &[Product], stages: usize) -> bool {
        passes.iter().all(|pass| pass.stages(self) >= stages)
    }

    pub const fn tile_routes(self) -> usize {
        self.height / self.planes
    }

    /// Each is a copy of the main loop, so they are close only where most tiles end, and where the matrix unit sets
    /// the pace.
    pub fn heights(self) -> Vec<usize> {
        let usual: &[usize] = match self.unit {
            _ if self.is_low => &[8, 16, 24],
            MatrixUnit::Warpgroup => &[16, 24, 40, 48],
            MatrixUnit::Warp => &[48],
            MatrixUnit::Basic => &[],
        };
        let is_at_top = |height: usize| height.is_multiple_of(16) && height + 16 >= self.height;
        let is_height = |height: &usize| height.is_multiple_of(32) || is_at_top(*height) || usual.contains(height);
        (8..=self.height).step_by(8).filter(is_height).collect()
    }

    /// On Hopper, of a thread that copies and of one that multiplies. A block's three warpgroups start with 168
    /// each, or with 80 beside another block.
    const fn registers(self) -> [usize; 2] {
        match (self.blocks, self.height) {
            (2, _) => [32, 104],
            (_, ..=160) => [56, 224],
            _ => [40, 232],
        }
    }

    pub fn context(self) -> Value {
        json!({
            "suffix": if self.is_low { "_low" } else { "" },
            "tile_routes": self.tile_routes(),
            "heights": self.heights(),
            "blocks": self.blocks,
            "registers": self.registers(),
        })
    }
}
