//! How benchmarks take their times: on cold weights, in turns, as medians.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ftgen_core::Size;
use ftgen_formats::{LayerSpec, RecordLayout};
use ftgen_runtime::memory;
use ftgen_runtime::store::Records;

/// The different experts among cold weights. The others are copies, at addresses of their own.
const DISTINCT_EXPERTS: usize = 4;

/// NaN if there are no values.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let middle = values.get(values.len().saturating_sub(1) / 2..=values.len() / 2);
    middle.map_or(f64::NAN, |middle| middle.iter().sum::<f64>() / middle.len() as f64)
}

/// How long `work` takes, in µs.
pub fn micros<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6)
}

/// Collects what `sample` returns, at least `least` times and for at least `span`.
pub fn sample_for<T>(span: Duration, least: usize, mut sample: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < least || start.elapsed() < span {
        samples.push(sample()?);
    }
    Ok(samples)
}

/// Each arm's median over rounds in which the arms take turns, so that a busy moment harms them alike.
pub fn interleave(arms: usize, rounds: usize, mut measure: impl FnMut(usize) -> Result<f64>) -> Result<Vec<f64>> {
    let mut samples = vec![Vec::new(); arms];
    for round in 0..rounds {
        for arm in (0..arms).map(|turn| (turn + round) % arms) {
            samples[arm].push(measure(arm)?);
        }
    }
    Ok(samples.into_iter().map(median).collect())
}

/// 4 GiB, over ten times the largest CPU caches, or a quarter of the free memory if that is less.
pub fn cold_bytes(mib: Option<usize>) -> usize {
    let affordable = memory::available().map_or(usize::MAX, |bytes| bytes as usize / 4);
    mib.map_or(affordable.min(4 << 30), |mib| mib.saturating_mul(1 << 20))
}

/// Synthetic layers that hold at least `bytes` together, on these NUMA nodes.
pub fn cold_layers(spec: &LayerSpec, bytes: usize, nodes: &[usize]) -> Result<Vec<Records>> {
    let layout = RecordLayout::new(spec);
    let layer_bytes = spec.experts * layout.bytes;
    let layers = bytes.div_ceil(layer_bytes).max(1);
    let (needed, free) = (layers.saturating_mul(layer_bytes), memory::available().unwrap_or(u64::MAX));
    ensure!(needed as u64 <= free, "the weights need {}, and {} of memory are free", Size(needed as u64), Size(free));
    let models = Records::build(spec, 0..DISTINCT_EXPERTS, |seed, record| {
        layout.synthesize(seed as u64, record);
        Ok(())
    })?;
    let copy = |expert: usize, record: &mut [u8]| {
        record.copy_from_slice(models.record(expert % DISTINCT_EXPERTS));
        Ok(())
    };
    (0..layers).map(|_| Ok(Records::build_on(nodes, spec, 0..spec.experts, copy)?)).collect()
}
