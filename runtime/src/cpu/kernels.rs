//! A loaded unit's entry points.

pub use ftgen_core::abi::cpu::*;
use ftgen_formats::LayerSpec;

use super::object::Object;
use crate::Result;
use crate::bundle::Unit;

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

    /// The place in `paths` of the one for an expert with this many routes. An `exact` one follows the written
    /// arithmetic.
    pub fn path_for(&self, routes: usize, exact: bool) -> usize {
        let suits = |Path { plan, .. }: &Path| routes >= plan.fewest_routes && (plan.reproducible || !exact);
        self.paths.iter().rposition(suits).unwrap_or(0)
    }
}
