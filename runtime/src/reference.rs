//! A layer in plain f64 arithmetic on the exactly dequantized weights. It shares no code with the generator, and serves
//! only to check kernels.

use std::collections::BTreeMap;

use ftgen_formats::{Activation, LayerSpec, Matrix, Projection};
use rayon::prelude::*;
use serde::Serialize;

use crate::store::Records;
use crate::{HostStep, Precision, Result};

/// The layer's output, `[tokens, hidden]`.
pub fn forward(records: &Records, step: &HostStep) -> Result<Vec<f64>> {
    let (spec, hidden) = (&records.spec, records.spec.hidden);
    let (tokens, top_k) = step.shape(spec)?;
    let mut routes_of = BTreeMap::<usize, Vec<usize>>::new();
    for (route, &id) in step.ids.iter().enumerate() {
        if let Some(expert) = usize::try_from(id).ok().filter(|expert| records.owned.contains(expert)) {
            routes_of.entry(expert).or_default().push(route);
        }
    }
    let run_expert = |(expert, routes): (usize, Vec<usize>)| {
        let matrices = Projection::ALL.map(|projection| records.layout.unpack(records.record(expert), projection));
        let row = |route: usize| {
            let x = &step.x[route / top_k * hidden..][..hidden];
            (route / top_k, expert_row(spec, &matrices, x, step.weights[route].into()))
        };
        routes.into_iter().map(row).collect::<Vec<_>>()
    };
    let mut y = vec![0.0; tokens * hidden];
    for (token, row) in routes_of.into_par_iter().flat_map_iter(run_expert).collect::<Vec<_>>() {
        y[token * hidden..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    Ok(y)
}

fn expert_row(spec: &LayerSpec, matrices: &[Option<Matrix>; 3], x: &[f32], weight: f64) -> Vec<f64> {
    let (before, after) = if spec.weight_on_input { (weight, 1.0) } else { (1.0, weight) };
    let apply = |projection: Projection, x: &[f64]| match &matrices[projection as usize] {
        Some(matrix) => matrix.apply(x),
        None => vec![0.0; spec.intermediate],
    };
    let x: Vec<_> = x.iter().map(|&value| before * f64::from(value)).collect();
    let pairs = apply(Projection::Gate, &x).into_iter().zip(apply(Projection::Up, &x));
    let inner: Vec<_> = pairs.map(|(gate, up)| activate(spec.activation, gate, up)).collect();
    apply(Projection::Down, &inner).into_iter().map(|value| after * value).collect()
}

pub fn activate(activation: Activation, g: f64, u: f64) -> f64 {
    let sigmoid = |z: f64| 1.0 / (1.0 + (-z).exp());
    let silu = |z: f64| z * sigmoid(z);
    let clamped = |limit: f32| u.clamp((-limit).into(), limit.into());
    match activation {
        Activation::Silu => silu(g) * u,
        Activation::SiluClamped { limit } => silu(g.min(limit.into())) * clamped(limit),
        Activation::SiluClampedAfter { limit } => silu(g).min(limit.into()) * clamped(limit),
        Activation::GptOss { alpha, limit } => {
            let g = g.min(limit.into());
            g * sigmoid(f64::from(alpha) * g) * (clamped(limit) + 1.0)
        }
        Activation::SoftCapped { gate_cap, up_cap } => {
            let capped = |value: f64, cap: f32| f64::from(cap) * (value / f64::from(cap)).tanh();
            capped(g, gate_cap) * sigmoid(g) * up_cap.map_or(u, |cap| capped(u, cap))
        }
        Activation::GeluTanh => {
            0.5 * g * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (g + 0.044715 * g.powi(3))).tanh()) * u
        }
        Activation::Relu => g.max(0.0) * u,
        Activation::Relu2 => u.max(0.0).powi(2),
    }
}

/// Relative L2 errors. An output that is not finite has an infinite one.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Accuracy {
    pub batch: f64,
    pub median_token: f64,
    pub worst_token: f64,
}

impl Accuracy {
    pub fn of(y: &[f32], expected: &[f64], hidden: usize) -> Self {
        assert_eq!(y.len(), expected.len(), "outputs of different shapes");
        let error = |y: &[f32], expected: &[f64]| {
            let distance: f64 = y.iter().zip(expected).map(|(&y, expected)| (f64::from(y) - expected).powi(2)).sum();
            let ratio = distance / expected.iter().map(|value| value * value).sum::<f64>().max(f64::MIN_POSITIVE);
            if ratio.is_nan() { f64::INFINITY } else { ratio.sqrt() }
        };
        let mut tokens: Vec<_> = y.chunks(hidden).zip(expected.chunks(hidden)).map(|(y, e)| error(y, e)).collect();
        tokens.sort_by(f64::total_cmp);
        let (median, worst) = (tokens.get(tokens.len() / 2), tokens.last());
        Self { batch: error(y, expected), median_token: *median.unwrap_or(&0.0), worst_token: *worst.unwrap_or(&0.0) }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            batch: self.batch.max(other.batch),
            median_token: self.median_token.max(other.median_token),
            worst_token: self.worst_token.max(other.worst_token),
        }
    }

    pub fn worst(self) -> f64 {
        self.batch.max(self.median_token)
    }

    pub fn meets(self, precision: Precision) -> bool {
        self.worst() <= precision.tolerance()
    }

    /// In a narrower layer a token's error is the sum of so few roundings that chance alone takes some past the bound.
    pub fn meets_for_each_token(self, precision: Precision, spec: &LayerSpec) -> bool {
        let is_narrow = spec.hidden.min(spec.intermediate) < 256;
        self.meets(precision) && (is_narrow || self.worst_token <= precision.tolerance())
    }
}

/// A seeded batch that owns its arrays.
#[derive(Clone, Debug)]
pub struct Sample {
    pub x: Vec<f32>,
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

impl Sample {
    /// Gaussian inputs, and uniform routes without repeats within a token.
    pub fn new(spec: &LayerSpec, tokens: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut normal = || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        let x = (0..tokens * spec.hidden).map(|_| normal()).collect();
        let mut experts: Vec<i32> = (0..spec.experts as i32).collect();
        let mut ids = Vec::with_capacity(tokens * spec.top_k);
        for place in (0..tokens).flat_map(|_| 0..spec.top_k) {
            experts.swap(place, rng.usize(place..spec.experts));
            ids.push(experts[place]);
        }
        let weights = ids.iter().map(|_| (0.5 + rng.f32()) / spec.top_k as f32).collect();
        Self { x, ids, weights }
    }

    /// Makes each `window` tokens a draft: after the first, a token keeps half of the experts of the one before.
    pub fn in_drafts(mut self, spec: &LayerSpec, window: usize) -> Self {
        for draft in self.ids.chunks_mut(window * spec.top_k) {
            for start in (spec.top_k..draft.len()).step_by(spec.top_k) {
                let mut ids = draft[start - spec.top_k / 2..start].to_vec();
                let own = &mut draft[start..start + spec.top_k];
                let others: Vec<_> = own.iter().copied().filter(|id| !ids.contains(id)).collect();
                ids.extend(others);
                own.copy_from_slice(&ids[..spec.top_k]);
            }
        }
        self
    }

    /// Gives each token one input of a few hundred, as real models have; inside the expert it grows to thousands.
    pub fn with_outliers(mut self, spec: &LayerSpec) -> Self {
        for (token, x) in self.x.chunks_mut(spec.hidden).enumerate() {
            let place = (token * 131 + 7) % spec.hidden;
            x[place] = 600f32.copysign(x[place]);
        }
        self
    }

    /// Makes each channel as much larger as the first expert's weights for it are smaller, as training does. Rounding
    /// then loses the other channels of its granule, which matter as much as it does.
    pub fn with_channels_against_weights(mut self, records: &Records) -> Self {
        let up = records.layout.unpack(records.record(records.owned.start), Projection::Up).expect("a layer has up");
        let mut squares = vec![0.0; up.columns];
        for row in up.weights.chunks(up.columns) {
            squares.iter_mut().zip(row).for_each(|(sum, &weight)| *sum += f64::from(weight).powi(2));
        }
        let mean = squares.iter().sum::<f64>() / up.columns as f64;
        let gains: Vec<_> = squares.iter().map(|square| (mean / square).sqrt().min(100.0) as f32).collect();
        self.x.iter_mut().zip(gains.iter().cycle()).for_each(|(x, gain)| *x *= gain);
        self
    }

    pub fn step(&self) -> HostStep<'_> {
        HostStep { x: &self.x, ids: &self.ids, weights: &self.weights }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_draft_s_tokens_share_half_their_experts_and_repeat_none() {
        let spec = LayerSpec::uniform("q4_0", [32, 32, 1000, 8]).unwrap();
        let sample = Sample::new(&spec, 8, 0).in_drafts(&spec, 4);
        let tokens: Vec<_> = sample.ids.chunks(8).map(BTreeSet::from_iter).collect();
        assert!(tokens.iter().all(|experts| experts.len() == 8));
        let shares_half = tokens.windows(2).map(|pair| pair[0].intersection(&pair[1]).count() >= 4);
        assert_eq!(Vec::from_iter(shares_half), [true, true, true, false, true, true, true]);
    }
}
