//! What an engine meets on the CPU, through the public interface: its steps, its threads and the options.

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
    let mut y = vec![f32::NAN; sample.x.len()];
    experts.forward(0, &sample.step(), &mut y).unwrap();
    y
}
