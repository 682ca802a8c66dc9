//! Makes the runtime's own routers guess what a benchmark wants: a router reads each expert's score from one channel of
//! its input, and the guesses are written into those channels.

use ftgen_formats::LayerSpec;
use ftgen_runtime::MemoryTensor;
use ftgen_runtime::reference::Sample;

/// It costs as much to run as a trained one. The layer has no more experts than channels.
pub fn router(spec: &LayerSpec) -> Vec<MemoryTensor> {
    let mut weights = vec![0f32; spec.experts * spec.hidden];
    weights.iter_mut().step_by(spec.hidden + 1).for_each(|weight| *weight = 1.0);
    let bytes: Vec<_> = weights.into_iter().flat_map(f32::to_le_bytes).collect();
    vec![MemoryTensor::new("layers.0.router.weight", "f32", &[spec.experts, spec.hidden], bytes)]
}

/// Changes a token's input so that [`router`] guesses these experts, in this order. Its values stay of the usual size.
pub fn write(x: &mut [f32], experts: usize, guesses: &[i32]) {
    x[..experts].iter_mut().for_each(|value| *value = -value.abs());
    for (rank, &guess) in guesses.iter().enumerate().rev() {
        x[..experts]
            .get_mut(guess as usize)
            .into_iter()
            .for_each(|value| *value = 2.0 - rank as f32 / guesses.len() as f32);
    }
}

/// Replaces each of a token's right guesses by a wrong one, unless a draw falls below `kept`.
pub fn degrade(guesses: &mut [i32], routes: &[i32], kept: f64, spec: &LayerSpec, seed: u64) {
    const STEPS: usize = 1000;
    let draw = |experts, top_k, tokens| {
        Sample::new(&LayerSpec { hidden: 1, experts, top_k, ..spec.clone() }, tokens, seed).ids
    };
    let others = draw(spec.experts, spec.experts.min(4 * guesses.len()), 1);
    let wrong: Vec<_> = others.into_iter().filter(|id| !routes.contains(id) && !guesses.contains(id)).collect();
    let (draws, mut wrong) = (draw(STEPS, 1, guesses.len()), wrong.into_iter());
    for (guess, draw) in guesses.iter_mut().zip(draws) {
        if routes.contains(guess) && f64::from(draw) >= kept * STEPS as f64 {
            *guess = wrong.next().unwrap_or(*guess);
        }
    }
}
