//! A layer's grouped products, and the constants of each.

use std::collections::BTreeMap;

use ftgen_core::abi::prefill::{Operand, PassPlan, SortedRoute, Tile};
use ftgen_formats::{Factor, MatrixLayout, RecordLayout, TILE_ROWS};
use serde::Serialize;

use super::expansion::{Expansion, run, run_words};
use super::shape::Shape;

/// Beyond this, more copies in flight gain nothing.
const MOST_STAGES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Gate and up together, tile by tile as the record has them.
    GateUp,
    Gate,
    Up,
    Down,
}

/// One launch of the grouped product.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    role: Role,
    record: &'a RecordLayout,
    /// The matrices of a lane's first and last two rows.
    matrices: [&'a MatrixLayout; 2],
}

#[derive(Serialize)]
pub struct PassContext<'a> {
    name: &'static str,
    format: &'a str,
    input: &'static str,
    epilogue: &'static str,
    constants: BTreeMap<&'static str, usize>,
    /// The constants that differ from shape to shape.
    rings: Vec<BTreeMap<&'static str, usize>>,
    expansion: Expansion,
}

impl<'a> Product<'a> {
    /// Gate and up share a pass where they share a format and the order of their columns.
    pub fn all(record: &'a RecordLayout) -> Vec<Self> {
        let alone = |role, matrix| Self { role, record, matrices: [matrix; 2] };
        let (up, down) = (&record.up, alone(Role::Down, &record.down));
        match &record.gate {
            Some(gate) if gate.spec.format == up.spec.format && !gate.spec.permuted && !up.spec.permuted => {
                vec![Self { role: Role::GateUp, record, matrices: [gate, up] }, down]
            }
            Some(gate) => vec![alone(Role::Gate, gate), alone(Role::Up, up), down],
            None => vec![alone(Role::Up, up), down],
        }
    }

    const fn name(&self) -> &'static str {
        ["gate_up", "gate", "up", "down"][self.role as usize]
    }

    /// The stages that fit a block's shared memory.
    pub fn stages(&self, shape: Shape) -> usize {
        (1..=MOST_STAGES).take_while(|&stages| self.shared_bytes(shape, stages) <= shape.shared_bytes).count()
    }

    fn run(&self) -> usize {
        run(&self.matrices[0].spec.format)
    }

    fn header_stride(&self) -> usize {
        self.matrices[0].block.codes_offset.max(16)
    }

    /// Items whose routes are in shared memory at once: those that the stages span, and one in its epilogue.
    fn slots(&self, stages: usize) -> usize {
        stages.div_ceil(padded_columns(self.matrices[0]) / (4 * self.run())) + 1
    }

    /// The size of the template's `Shared`, which checks it.
    fn shared_bytes(&self, shape: Shape, stages: usize) -> usize {
        let weights = 4 * run_words(&self.matrices[0].spec.format) * 64 + self.header_stride();
        let stage = shape.height * 4 * self.run() * shape.operand.bytes() + 2 * shape.warps * weights + 16;
        let scale = if shape.operand == Operand::Bf16 { 0 } else { 8 };
        let slot = size_of::<Tile>() + 16 + shape.height / shape.planes * (size_of::<SortedRoute>() + scale);
        (stages * stage + self.slots(stages) * slot + 16).next_multiple_of(1024)
    }

    /// Whether rows come from a staged row per token rather than per route.
    fn gathers(&self) -> bool {
        self.role != Role::Down && !self.matrices[0].spec.permuted
    }

    pub fn plan(&self, shape: Shape) -> PassPlan {
        PassPlan {
            name: self.name().into(),
            padded_columns: padded_columns(self.matrices[0]),
            gathers: self.gathers(),
            shared_bytes: self.shared_bytes(shape, self.stages(shape)) as u32,
        }
    }

    fn ring(&self, shape: Shape) -> BTreeMap<&'static str, usize> {
        let stages = self.stages(shape);
        [("STAGES", stages), ("SLOTS", self.slots(stages)), ("SHARED_BYTES", self.shared_bytes(shape, stages))].into()
    }

    pub fn context(&self, shapes: &[Shape], paired: bool) -> PassContext<'a> {
        let ([matrix, second], shape, fused) = (self.matrices, shapes[0], self.role == Role::GateUp);
        let (after_gate, activates) = (self.role == Role::Up && self.record.gate.is_some(), self.role != Role::Down);
        let stored_channels = if activates { padded_columns(&self.record.down) } else { matrix.rows };
        let strip = shape.warps * if fused { TILE_ROWS } else { 2 * TILE_ROWS };
        let next_run = run(&self.record.down.spec.format);
        // A strip that holds no whole step of the down product keeps each warp's channels together.
        let spread = if activates && strip >= 4 * next_run { next_run } else { strip / shape.warps / 4 };
        let lines = &matrix.block.header_lines;
        let factor_stride = |matrix: &MatrixLayout| if matrix.spec.factor == Factor::PerRow { 4 } else { 0 };
        let constants = [
            ("FUSED", fused.into()),
            ("GATHERS", self.gathers().into()),
            ("BESIDE_SORT", (self.gathers() && !after_gate).into()),
            ("ORDER", matrix.order_offset.filter(|_| activates).unwrap_or(0)),
            ("COLUMNS", matrix.columns),
            ("PADDED_COLUMNS", padded_columns(matrix)),
            ("CHANNELS", matrix.rows),
            ("STORED_CHANNELS", stored_channels),
            ("STRIP", strip),
            ("STRIPS", stored_channels.div_ceil(strip)),
            ("SPREAD", spread),
            ("SCALED", (!matrix.spec.format.fields.is_empty()).into()),
            ("RUN", self.run()),
            ("NEXT_RUN", next_run),
            ("WORDS", run_words(&matrix.spec.format)),
            ("TILES", matrix.tiles() << usize::from(fused)),
            ("FIRST_TILE", matrix.first_tile),
            ("TILE_STRIDE", matrix.tile_stride >> usize::from(fused)),
            ("BLOCK_STRIDE", matrix.block.stride()),
            ("HEADER_BYTES", matrix.block.codes_offset),
            ("HEADER_STRIDE", self.header_stride()),
            ("FIRST_LINE", lines.first().map_or(0, |line| line.offset)),
            ("LAST_LINE", lines.len().saturating_sub(1)),
            ("NARROW_BYTES", lines.last().map_or(4, |line| line.bytes)),
            ("FACTOR_0", matrix.factor_offset.unwrap_or(0)),
            ("FACTOR_1", second.factor_offset.unwrap_or(0)),
            ("FACTOR_STRIDE_0", factor_stride(matrix)),
            ("FACTOR_STRIDE_1", factor_stride(second)),
            ("BIAS_0", matrix.bias_offset.unwrap_or(0)),
            ("BIAS_1", second.bias_offset.unwrap_or(0)),
        ];
        PassContext {
            name: self.name(),
            format: &matrix.spec.format.name,
            input: if activates { "a.staged" } else { "a.hidden" },
            epilogue: match self.role {
                Role::Gate => "KeepGate",
                Role::Down => "Scatter",
                _ if after_gate => "Activate<true>",
                _ => "Activate<false>",
            },
            constants: constants.into(),
            rings: shapes.iter().map(|&shape| self.ring(shape)).collect(),
            expansion: Expansion::new(matrix, shape.operand, paired, &format!("grid_{}", self.name())),
        }
    }
}

/// Whole steps, of four runs each.
fn padded_columns(matrix: &MatrixLayout) -> usize {
    matrix.columns.next_multiple_of(4 * run(&matrix.spec.format))
}
