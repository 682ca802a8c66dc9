//! The arguments that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ftgen_checkpoint::{ACTIVATIONS, Model, ModelOptions, WRITERS};
use ftgen_core::Size;
use ftgen_runtime::{Backend, Options, Precision};

#[derive(clap::Args)]
pub struct ModelArguments {
    /// A Hugging Face folder, hub id or URL, a .gguf or packed file, a config.json, or a preset
    pub model: String,
    #[command(flatten)]
    pub overrides: ModelOverrides,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOverrides {
    /// The format of a preset's or a config.json's synthetic weights; GATE+UP+DOWN mixes three
    #[arg(long)]
    pub format: Option<String>,
    /// The experts' activation, for an architecture that ftgen does not know
    #[arg(long, value_parser = PossibleValuesParser::new(ACTIVATIONS))]
    activation: Option<String>,
    /// The sigmoid's slope in the gpt_oss activation
    #[arg(long)]
    alpha: Option<f32>,
    /// The limit of a clamped activation; 0 drops a clamp that the model states
    #[arg(long)]
    limit: Option<f32>,
    /// The caps of the soft_capped activation; the second may be 0, for none
    #[arg(long, value_name = "GATE,UP", value_parser = pair)]
    caps: Option<(f32, f32)>,
    /// The router's weight multiplies the expert's input, as in Llama 4
    #[arg(long)]
    weight_on_input: bool,
    /// The branch, tag or commit of a hub id
    #[arg(long)]
    pub revision: Option<String>,
    /// Merge this PEFT LoRA adapter into unquantized experts; `none` leaves out the one in the model's folder
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The program that wrote the file, where two would have stored it differently
    #[arg(long, value_parser = PossibleValuesParser::new(WRITERS), ignore_case = true)]
    writer: Option<String>,
    /// Keys and tensors that ftgen does not know, and that do not change the routed experts
    #[arg(long, value_delimiter = ',', value_name = "NAME,..")]
    ignore: Vec<String>,
}

impl ModelArguments {
    pub fn open(&self) -> anyhow::Result<Model> {
        Ok(Model::open(&self.model, &self.overrides.options())?)
    }
}

impl ModelOverrides {
    pub fn options(&self) -> ModelOptions {
        let mut options = ModelOptions::default();
        options.format = self.format.clone();
        options.activation = self.activation.clone();
        (options.alpha, options.limit, options.caps) = (self.alpha, self.limit, self.caps);
        options.weight_on_input = self.weight_on_input;
        options.revision = self.revision.clone();
        options.adapter = self.adapter.clone();
        options.writer = self.writer.clone();
        options.ignore = self.ignore.clone();
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Execution")]
pub struct ExecutionArguments {
    /// Where experts run; `gpu` keeps all of them resident [default: auto]
    #[arg(long, value_parser = one_of(Backend::ALL, Backend::name), ignore_case = true)]
    pub backend: Option<Backend>,
    #[command(flatten)]
    pub tuning: RunArguments,
}

/// The execution options apart from the backend.
#[derive(clap::Args)]
#[command(next_help_heading = "Execution")]
pub struct RunArguments {
    /// CPU threads [default: one per physical core]
    #[arg(long)]
    pub threads: Option<NonZeroUsize>,
    /// The CPU tier [default: the best that this processor has]
    #[arg(long, value_name = "TIER")]
    pub isa: Option<String>,
    /// Experts that the GPU cache holds [default: what fits]
    #[arg(long)]
    pub slots: Option<usize>,
    /// The most RAM for the experts, such as 48G; the others are read from disk [default: all, if they fit]
    #[arg(long, value_name = "SIZE")]
    pub host_bytes: Option<Size>,
    /// The bound on the relative error: 2.5e-2, 6e-3, or 1.5e-1 with prompts in FP8 on a GPU [default: fast]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name), ignore_case = true)]
    pub precision: Option<Precision>,
    /// Give a token the same bits whatever the threads, the batch and, for quantized formats, the processor
    #[arg(long)]
    pub reproducible: bool,
    /// Size the GPU cache so that this many MiB stay free, unless --slots is given
    #[arg(long, value_name = "MIB")]
    pub reserve_mib: Option<u32>,
    /// Do not fetch the next layer's likely experts between steps
    #[arg(long)]
    pub no_look_ahead: bool,
    /// Do not read the profile that `tune` and `bench bw` keep for this machine
    #[arg(long)]
    pub ignore_profile: bool,
    /// The GPU's ordinal
    #[arg(long, default_value_t = 0)]
    pub device: usize,
}

impl ExecutionArguments {
    pub fn options(&self) -> Options {
        let mut options = self.tuning.options();
        options.backend = self.backend.unwrap_or_default();
        options
    }
}

impl RunArguments {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.threads, options.isa) = (self.threads.map(usize::from), self.isa.clone());
        (options.slots, options.device) = (self.slots, self.device);
        (options.precision, options.reproducible) = (self.precision.unwrap_or_default(), self.reproducible);
        options.reserve_bytes = self.reserve_mib.map(|mib| (mib as usize) << 20);
        options.host_bytes = self.host_bytes.map(|size| size.0 as usize);
        (options.ignore_profile, options.look_ahead) = (self.ignore_profile, !self.no_look_ahead);
        options.tuned_decode_tokens = true;
        options
    }
}

/// Parses one of the runtime's named variants, and lists them in the help.
pub fn one_of<T>(all: &'static [T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + std::str::FromStr<Err = ftgen_runtime::Error> + 'static,
{
    PossibleValuesParser::new(all.iter().map(|&variant| name(variant))).try_map(|text| text.parse())
}

fn pair(text: &str) -> Result<(f32, f32), &'static str> {
    let parse = |(first, second): (&str, &str)| first.trim().parse().ok().zip(second.trim().parse().ok());
    text.split_once(',').and_then(parse).ok_or("expected two numbers, as in 4,25")
}

/// Parses a number from 0 to 1.
pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}
