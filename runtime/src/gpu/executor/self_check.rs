//! Kernels that have never met real hardware prove themselves on the user's card before they serve.

use std::sync::Arc;

use super::GpuExecutor;
use crate::gpu::driver::Device;
use crate::gpu::host::Host;
use crate::reference::{self, Accuracy, Sample};
use crate::store::Records;
use crate::{Backend, Bundle, Error, HostStep, Options, Result};

/// More than the slots, so that experts are fetched, evicted and hit.
const EXPERTS: usize = 3;
const SLOTS: usize = 2;
/// Batches repeat these, so that the reference has little to do.
const DISTINCT_TOKENS: usize = 3;
const DECODE_TOKENS: usize = 4;
/// One token's kernels, a batch's, and the grouped GEMM with tiles of several heights.
const BATCHES: [usize; 5] = [1, 2, DECODE_TOKENS, 5, 64];

/// Runs random experts of each kind of layer through a small executor, and compares with the f64 reference.
pub fn run(device: &Device, bundle: &Bundle, layers: &[Arc<Records>], options: &Options) -> Result<()> {
    let mut kinds: Vec<Arc<Records>> = Vec::new();
    for Records { spec, .. } in layers.iter().map(Arc::as_ref) {
        if kinds.iter().all(|known| known.spec != *spec) {
            kinds.push(Arc::new(Records::random(spec, 1, EXPERTS.min(spec.experts))?));
        }
    }
    let Options { precision, reproducible, workspace_bytes, deadline_ms, .. } = *options;
    // The handshake with the CPU has a trial of its own.
    let backend = if options.backend == Backend::Gpu { Backend::Gpu } else { Backend::Offload };
    let (slots, max_decode_tokens) = (Some(SLOTS * kinds.len()), DECODE_TOKENS);
    let options = Options {
        backend,
        precision,
        reproducible,
        workspace_bytes,
        deadline_ms,
        slots,
        max_decode_tokens,
        ..Options::default()
    };
    let mut executor = GpuExecutor::unchecked(&Host::new(kinds.clone(), None), device, bundle, &options)?;

    for (layer, records) in kinds.iter().enumerate() {
        let (spec, mut sample) = (&records.spec, Sample::new(&records.spec, DISTINCT_TOKENS, 1));
        sample.ids.iter_mut().for_each(|id| *id %= records.owned.len() as i32);
        let expected = reference::forward(records, &sample.step())?;
        for tokens in BATCHES {
            let (values, routes) = (tokens * spec.hidden, tokens * spec.top_k);
            let (x, ids, weights) =
                (cycle(&sample.x, values), cycle(&sample.ids, routes), cycle(&sample.weights, routes));
            let mut y = vec![f32::NAN; values];
            executor.run_host(layer, &HostStep { x: &x, ids: &ids, weights: &weights }, &mut y)?;
            let accuracy = Accuracy::of(&y, &cycle(&expected, values), spec.hidden);
            if !accuracy.meets(precision) {
                let (card, format) = (device.info(), spec.format_name());
                return Err(Error::Device(format!(
                    "the {format} kernels disagree with the reference on {} ({}): with {tokens} tokens the error is \
                     {:.1e}, where {:.1e} is allowed. This card will not be used; run with the cpu backend, and please \
                     report it",
                    card.name,
                    card.target.name,
                    accuracy.worst(),
                    precision.tolerance()
                )));
            }
        }
    }
    Ok(())
}

fn cycle<T: Copy>(values: &[T], count: usize) -> Vec<T> {
    values.iter().copied().cycle().take(count).collect()
}
