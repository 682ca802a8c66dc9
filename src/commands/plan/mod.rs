//! `ftgen plan`: whether a model fits, where its parts would live, and how fast it would run.

mod estimate;
mod machine;
mod print;

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use ftgen_checkpoint::{HubName, Model, ModelOptions};
use ftgen_core::Size;
use rayon::prelude::*;
use serde::Serialize;

use self::estimate::{Estimate, Home};
use self::machine::Machine;
use super::arguments::ModelArguments;
use super::bench::busy;
use super::output::{count_progress, print_json, with_flags};

#[derive(clap::Args)]
pub struct Arguments {
    /// The memory to plan for, such as 64G [default: what is available here]
    #[arg(long, value_name = "SIZE")]
    ram: Option<Size>,
    /// The GPU's memory, or 0 for no GPU [default: what is free on this machine's]
    #[arg(long, value_name = "SIZE")]
    vram: Option<Size>,
    /// The tokens that the engine keeps in its KV cache
    #[arg(long, value_name = "N", default_value_t = 8192, value_parser = clap::value_parser!(u64).range(1..=1 << 30))]
    context: u64,
    /// CPU threads [default: one per physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Serialize)]
struct Plan {
    model: String,
    #[serde(flatten)]
    estimate: Estimate,
    /// Absent if the model does not fit.
    command: Option<String>,
    /// For llama.cpp, where the model fits only with its experts on disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_command: Option<String>,
}

/// One of several models, which ftgen cannot run.
#[derive(Serialize)]
struct Refused {
    model: String,
    reason: String,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (name, mut options) = (&arguments.model.model, arguments.model.overrides.options());
    options.revision = options.revision.or_else(|| HubName::parse(name)?.revision);
    let choices = Model::choices(name, &options)?;
    let (models, refused) = if choices.is_empty() {
        (vec![(name.clone(), arguments.model.open()?)], Vec::new())
    } else {
        open_all(choices, &options)
    };

    busy::start(false);
    let mut machine = Machine::new(arguments.ram, arguments.vram, arguments.threads)?;
    let (mut plans, progress) = (Vec::new(), count_progress("timing the experts", models.len()));
    for (name, model) in progress.wrap_iter(models.into_iter()) {
        let estimate = Estimate::new(&model, &mut machine, arguments.context)?;
        let command = || command(&name, &model, &estimate, &arguments);
        let pages = !estimate.fits && estimate.ram_beside_experts() < machine.ram_bytes && model.gguf_file().is_some();
        let disk_command = pages.then(command).transpose()?;
        plans.push(Plan { command: estimate.fits.then(command).transpose()?, disk_command, model: name, estimate });
    }
    drop(progress);
    plans.sort_by_key(|plan| plan.estimate.experts.bytes);
    let assumptions = machine.assumptions();
    if arguments.json {
        let (context, busy) = (arguments.context, busy::has_been());
        return print_json(&serde_json::json!({
            "machine": machine, "context": context, "plans": plans, "refused": refused, "assumptions": assumptions, "busy": busy,
        }));
    }
    busy::has_been();
    print::all(&machine, arguments.context, &plans, &refused, &assumptions);
    Ok(())
}

fn open_all(names: Vec<String>, options: &ModelOptions) -> (Vec<(String, Model)>, Vec<Refused>) {
    let progress = count_progress("reading headers", names.len());
    let open = |name: String| {
        let opened = Model::open(&name, options);
        progress.inc(1);
        match opened {
            Ok(model) => rayon::iter::Either::Left((name, model)),
            Err(error) => {
                let reason = with_flags(error.to_string().trim_start_matches(&format!("{name}: ")));
                rayon::iter::Either::Right(Refused { model: name, reason })
            }
        }
    };
    names.into_par_iter().partition_map(open)
}

/// For a shell.
fn command(name: &str, model: &Model, estimate: &Estimate, arguments: &Arguments) -> Result<String> {
    let (context, overrides) = (arguments.context.to_string(), &arguments.model.overrides);
    let hub = HubName::parse(name).filter(|_| !std::path::Path::new(name).exists());
    let mut words = vec!["ftgen"];
    if let Some((file, path)) = model.gguf_file() {
        words.push("exec");
        if !estimate.fits {
            words.extend(["--packed-copy", "packed-experts"]);
        }
        words.extend(["--", "llama-server"]);
        match &hub {
            Some(hub) => words.extend(["--hf-repo", &hub.repository, "--hf-file", file]),
            None => words.extend(["-m", path.to_str().context("the model's path is not UTF-8")?]),
        }
        words.extend(["-c", &context]);
        match (estimate.other_weights.home, estimate.experts.home) {
            (Home::Gpu, Home::Ram) => words.push("--cpu-moe"),
            (Home::Ram, _) if estimate.has_gpu => words.extend(["--device", "none"]),
            _ => {}
        }
    } else if model.is_synthetic() || model.is_packed() {
        words.extend(["bench", "decode", name]);
        words.extend(overrides.format.iter().flat_map(|format| ["--format", format]));
    } else {
        words.extend(["exec", "--", "transformers", "serve", hub.as_ref().map_or(name, |hub| &hub.repository)]);
    }
    Ok(shlex::try_join(words)?)
}
