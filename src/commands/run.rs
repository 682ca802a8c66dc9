//! `ftgen run`

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ftgen::{Bundle, Dtype, Experts, HostStep, Model, embed};
use ftgen_core::output::Output;
use ftgen_runtime::profile::Profile;
use safetensors::tensor::TensorView;
use safetensors::{Dtype as Stored, SafeTensors};

use super::arguments::{ExecutionArguments, ModelArguments};
use super::output::{compile_progress, load_progress, print_json};

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's own number for the layer
    #[arg(long)]
    layer: usize,
    /// A safetensors file with x [T, H], ids [T, k] and weights [T, k]
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write y [T, H] to
    #[arg(long, value_name = "OUT")]
    output: PathBuf,
    /// Use these kernels instead of building them
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Print the runtime's report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    execution: ExecutionArguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { layer, input, output, .. } = &arguments;
    let model = Model { checkpoint: arguments.model.open()? };
    let spec = &model.checkpoint.layer(*layer)?.spec;
    let kernels = arguments.bundle.iter().flat_map(|folder| Bundle::files(folder));
    let inputs = model.checkpoint.own_files().with("also an input", [input, &Profile::path()]);
    let output = Output::new(output, &inputs.with("a file of the bundle", kernels))?;

    let in_input = || input.display().to_string();
    let file = std::fs::read(input).with_context(in_input)?;
    let [x, ids, weights] = read_batch(&file, spec.hidden).with_context(in_input)?;
    let (tokens, top_k) = (ids.view.shape()[0], ids.view.shape()[1]);
    let step = HostStep {
        x: &embed::floats(x.view.data(), x.dtype),
        ids: &embed::ids(ids.view.data(), ids.dtype, top_k, spec.experts).with_context(in_input)?,
        weights: &embed::floats(weights.view.data(), weights.dtype),
    };
    step.shape(spec).with_context(in_input)?;

    let mut options = arguments.execution.options();
    options.layers = Some(vec![*layer]);
    let mut experts = match &arguments.bundle {
        Some(folder) => Experts::load_with_progress(&model, &Bundle::open(folder)?, &options, &load_progress())?,
        None => ftgen::kernels::compile_and_load(&model, &options, &compile_progress(), &load_progress())?,
    };
    let mut y = vec![0.0f32; step.x.len()];
    experts.forward(*layer, &step, &mut y)?;
    let report = experts.report()?;

    let y = TensorView::new(Stored::F32, vec![tokens, spec.hidden], bytemuck::cast_slice(&y))?;
    output.write(&safetensors::serialize([("y", y)], None)?)?;
    report.fallbacks.iter().for_each(|reason| tracing::debug!("{reason}"));
    if arguments.json { print_json(&report) } else { Ok(()) }
}

struct Array<'a> {
    view: TensorView<'a>,
    dtype: Dtype,
}

/// x, ids and weights, with their types and shapes checked.
fn read_batch(file: &[u8], hidden: usize) -> Result<[Array<'_>; 3]> {
    let tensors = SafeTensors::deserialize(file)
        .map_err(|error| anyhow!("not a safetensors file, or a truncated one ({error})"))?;
    let array = |name: &str| {
        let view =
            tensors.tensor(name).map_err(|_| anyhow!("the tensor {name} is missing; x, ids and weights are needed"))?;
        let dtype = match (name == "ids", view.dtype()) {
            (false, Stored::F32) => Dtype::F32,
            (false, Stored::F16) => Dtype::F16,
            (false, Stored::BF16) => Dtype::Bf16,
            (true, Stored::I32) => Dtype::I32,
            (true, Stored::I64) => Dtype::I64,
            (false, other) => bail!("{name} has the type {other}; it must be F32, F16 or BF16"),
            (true, other) => bail!("{name} has the type {other}; it must be I32 or I64"),
        };
        Ok(Array { view, dtype })
    };
    let arrays = [array("x")?, array("ids")?, array("weights")?];
    let [x, ids, weights] = arrays.each_ref().map(|array| array.view.shape());
    ensure!(x.len() == 2 && x[1] == hidden, "x has the shape {x:?}; it must be [tokens, {hidden}], the hidden size");
    ensure!(
        ids.len() == 2 && ids[0] == x[0],
        "ids has the shape {ids:?}; it must be [{}, k], a row for each token",
        x[0]
    );
    ensure!(weights == ids, "weights has the shape {weights:?}; it must be that of ids, {ids:?}");
    Ok(arrays)
}
