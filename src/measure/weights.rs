//! Gigabytes of weights, quickly: a few random experts, repeated.

use std::sync::Arc;

use ftgen_checkpoint::Layer;
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::placement::Placement;
use ftgen_runtime::load::{check_fit, owned, owned_bytes, records};
use ftgen_runtime::memory;
use ftgen_runtime::store::Records;

use crate::{Model, Options, Progress, Result};

/// A whole layer that repeats `distinct` random experts.
pub fn synthetic_records(spec: &LayerSpec, seed: u64, distinct: usize) -> Result<Records> {
    let few = Records::random(spec, seed, distinct.clamp(1, spec.experts))?;
    if few.owned.len() == spec.experts { Ok(few) } else { repeated_records(&few, spec.experts) }
}

/// The first `count` experts of a layer, in new memory, that repeat these records.
pub fn repeated_records(few: &Records, count: usize) -> Result<Records> {
    Records::build(&few.spec, 0..count, |expert, record| {
        record.copy_from_slice(few.record(few.owned.start + expert % few.owned.len()));
        Ok(())
    })
}

/// A model's records, where a synthetic one that is not in a file repeats a few experts.
pub fn cold_records(
    model: &Model,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Vec<Arc<Records>>> {
    if !model.checkpoint.is_synthetic() || model.checkpoint.is_packed() {
        return records(model, options, progress);
    }
    let (layers, nodes) = (model.chosen_layers(options)?, Placement::from(options).resolve()?.nodes);
    check_fit(layers.iter().map(|layer| owned_bytes(&layer.spec, options)).sum::<Result<_>>()?, memory::available())?;
    let repeat = |Layer { number, spec }: &Layer| {
        let few = Records::build(spec, 0..spec.experts.min(5), |expert, record| {
            Ok(model.checkpoint.pack_expert(*number, expert, record)?)
        })?;
        Records::build_on(&nodes, spec, owned(spec, options)?, |expert, record| {
            record.copy_from_slice(few.record(expert % few.owned.len()));
            Ok(())
        })
    };
    layers.into_iter().map(|layer| repeat(layer).map(Arc::new)).collect()
}
