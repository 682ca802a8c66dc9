//! What an engine meets on the CPU, through the public interface: its steps, its threads and the options.

mod cards;
mod disk;
mod options;
mod steps;
mod threads;

use ftgen::{Backend, Experts, Options};
use ftgen_formats::LayerSpec;
use ftgen_runtime::reference::Sample;
use ftgen_testkit::layers::{assert_same_bits, model, uniform};

fn layer() -> LayerSpec {
    uniform("q4_k")
}

fn load() -> Experts {
    let mut options = Options::default();
    options.backend = Backend::Cpu;
    ftgen::load(&model(&[layer()]), &options).unwrap()
}

fn forward(experts: &mut Experts, sample: &Sample) -> Vec<f32> {
    try_layer(experts, 0, sample).unwrap()
}

fn try_layer(experts: &mut Experts, layer: usize, sample: &Sample) -> ftgen::Result<Vec<f32>> {
    let mut y = vec![f32::NAN; sample.x.len()];
    experts.forward(layer, &sample.step(), &mut y).map(|()| y)
}

/// A GPU's result against the CPU's: a prompt has other arithmetic there.
#[track_caller]
fn assert_alike(got: &[f32], expected: &[f32], tokens: usize, what: &str) {
    if tokens <= Options::default().max_decode_tokens {
        return assert_same_bits(got, expected, what);
    }
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    let error = norm(&mut got.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
    assert!(error < 2.5e-2, "{what}: {error}");
}
