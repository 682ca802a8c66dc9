//! What the generator and the executor agree on, and a loaded unit's entry points.

use ftgen_formats::LayerSpec;
use serde::{Deserialize, Serialize};

use super::object::Object;
use crate::bundle::Unit;
use crate::{Result, kernel_struct};

/// Matrix instructions read whole groups of this many routes' inputs, past the last one too.
pub const ROUTE_PADDING: usize = 32;

kernel_struct! {
    /// One token's use of one expert. The inputs are encoded as their matrices want them.
    pub struct Route {
        x: *const f32 as "const float*",
        gate_input: *mut u8 as "u8*",
        up_input: *mut u8 as "u8*",
        down_input: *mut u8 as "u8*",
        output: *mut f32 as "float*",
        weight: f32 as "float",
    }
}

kernel_struct! {
    /// A piece of one expert's work, for `count` routes: at least one, and at most [`PathPlan::most_routes`].
    /// Preparing takes only the first, but is told how many its pass has.
    pub struct ExpertArgs {
        record: *const u8 as "const u8*",
        piece: usize as "u64",
        /// Where this thread will read next. It is only prefetched.
        next: *const u8 as "const u8*",
        routes: *const Route as "const Route*",
        count: usize as "u64",
    }
}

kernel_struct! {
    /// A range of one token's output, in granules.
    pub struct CombineArgs {
        /// A weighted row for each route, or null where it was skipped.
        rows: *const *const f32 as "const float* const*",
        top_k: usize as "u64",
        first: usize as "u64",
        granules: usize as "u64",
        y: *mut f32 as "float*",
    }
}

kernel_struct! {
    /// A granule of int8 activations. The arrays have an element for each group.
    pub struct Quantized {
        values: [i8; 32] as "i8[32]",
        scale: f32 as "float",
        /// The values' sum times the offset of the weights' bytes: where a dot product starts.
        starts: [i32; 2] as "i32[2]",
        sums: [f32; 2] as "float[2]",
        scaled_sums: [f32; 2] as "float[2]",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The vector path, then any that take over for experts with more routes.
    pub paths: Vec<PathPlan>,
    /// Tiles in a piece of the down matrix.
    pub down_tiles: usize,
    /// The most tasks that a thread claims at once, for each route that an expert has.
    pub claim: usize,
    /// Into how many claims a thread divides its share of the tasks that are left.
    pub portions: usize,
    pub slot: Slot,
}

/// One way through an expert, with entry points `NAME_prepare`, `NAME_gate_up` and `NAME_down`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathPlan {
    pub name: String,
    /// Whether it follows the written arithmetic, so that a token's bits do not depend on its batch.
    pub reproducible: bool,
    pub fewest_routes: usize,
    pub most_routes: usize,
    /// Whether a token's routes can share its encoded input.
    pub input_per_token: bool,
    /// If a pass's inputs lie granule by granule, across all of their slots: a route's bytes in each.
    pub interleaved: Option<usize>,
    /// Whether the gate reads the up matrix's input.
    pub shares_input: bool,
}

/// A route's scratch memory: the up matrix's input comes first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub gate_input: usize,
    pub down_input: usize,
    pub output: usize,
    pub bytes: usize,
}

pub type Entry<Args> = unsafe extern "C" fn(&Args);

pub struct Path {
    pub plan: PathPlan,
    pub prepare: Entry<ExpertArgs>,
    pub gate_up: Entry<ExpertArgs>,
    pub down: Entry<ExpertArgs>,
}

pub struct Kernels {
    pub layer: LayerSpec,
    pub plan: Plan,
    pub paths: Vec<Path>,
    pub prefetch: Entry<ExpertArgs>,
    pub combine: Entry<CombineArgs>,
    _code: Object,
}

impl Kernels {
    pub fn load(unit: &Unit, reproducible: bool) -> Result<Self> {
        fn entry<Args>(code: &Object, name: &str) -> Result<Entry<Args>> {
            // SAFETY: a bundle is trusted like a library, and the generator gives each entry point these arguments.
            Ok(unsafe { std::mem::transmute::<*const u8, Entry<Args>>(code.function(name)?) })
        }
        let (plan, code): (Plan, _) = (unit.plan()?, Object::load(unit.binary.as_deref().unwrap_or_default())?);
        let path = |plan: &PathPlan| {
            let [prepare, gate_up, down] =
                ["prepare", "gate_up", "down"].map(|stage| entry(&code, &format!("{}_{stage}", plan.name)));
            Ok(Path { plan: plan.clone(), prepare: prepare?, gate_up: gate_up?, down: down? })
        };
        let paths = plan.paths.iter().filter(|path| path.reproducible || !reproducible).map(path);
        Ok(Self {
            layer: unit.key.problem.layer.clone(),
            paths: paths.collect::<Result<_>>()?,
            prefetch: entry(&code, "prefetch")?,
            combine: entry(&code, "combine")?,
            plan,
            _code: code,
        })
    }

    /// The place in `paths` of the one for an expert with this many routes.
    pub fn path_for(&self, routes: usize) -> usize {
        self.paths.iter().rposition(|path| routes >= path.plan.fewest_routes).unwrap_or(0)
    }
}
