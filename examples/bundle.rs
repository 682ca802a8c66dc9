//! Runs one token with a bundle that `ftgen build` wrote. It needs only the crate `ftgen-runtime`, and no LLVM.
//!
//!     cargo run --release --example bundle -- MODEL BUNDLE

use ftgen_runtime::{Bundle, Experts, HostStep, Model, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (model, bundle) = arguments.next().zip(arguments.next()).ok_or("usage: bundle MODEL BUNDLE")?;
    let model = Model::open(model)?;
    let layer = model.layers().remove(0);
    let mut options = Options::default();
    options.layers = Some(vec![layer.number]);
    let mut experts = Experts::load(&model, &Bundle::open(bundle)?, &options)?;

    let x: Vec<_> = (0..layer.hidden).map(|column| (column % 7) as f32 - 3.0).collect();
    let mut y = vec![0.0; layer.hidden];
    experts.forward(layer.number, &HostStep { x: &x, ids: &[0, 1], weights: &[0.75, 0.25] }, &mut y)?;
    println!("{:?}", &y[..3]);
    Ok(())
}
