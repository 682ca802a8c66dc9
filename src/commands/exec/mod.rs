//! Runs a command with the ggml plug-in, and with the adapters for engines in Python.

use std::env::var_os;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ftgen::embed::EngineReport;
use ftgen_core::os::child;
use ftgen_core::output::{Inputs, Output};
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::{Options, trace};
use serde_json::{Map, Value};

use super::arguments::ExecutionArguments;

const PLUG_IN: &str = "libftgen_ggml.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// Write the steps served, the layers declined and each model's report as JSON when the command ends
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Record every token's routes, for `ftgen bench cache`; steps on a GPU are then slower
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// For llama.cpp, where experts do not fit in RAM: write a packed copy of them to this folder, and read it on demand
    #[arg(long, value_name = "FOLDER")]
    packed_copy: Option<PathBuf>,
    /// The command and its arguments, such as: llama-server -m model.gguf
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    execution: ExecutionArguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut options = arguments.execution.options();
    // The command may change its folder.
    options.trace = arguments.trace.as_deref().map(std::path::absolute).transpose()?;
    options.trace.as_deref().map(trace::output).transpose()?;
    let (plug_in, options) = (find_plug_in()?, options_text(&options)?);
    // A server may run for days before the report is due, so the path is tried now.
    let named = arguments.command.iter().flat_map(|word| {
        [Some(word.as_os_str()), word.to_str().and_then(|word| Some(word.split_once('=')?.1.as_ref()))]
    });
    let inputs = Inputs::default().with("also named by the command", named.flatten());
    let output = arguments.report.as_deref().map(|path| Output::new(path, &inputs)).transpose()?;
    let scratch = tempfile::Builder::new().prefix("ftgen-exec-").tempdir()?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).env("FTGEN_OPTIONS", options).env("FTGEN_REPORT", scratch.path());
    command.env("LD_PRELOAD", preloads(&plug_in, scratch.path())?);
    if var_os("GGML_BACKEND_PATH").is_none() {
        command.env("GGML_BACKEND_PATH", &plug_in);
    }
    if let Some(folder) = &arguments.packed_copy {
        command.env("FTGEN_PACKED_COPY", std::path::absolute(folder)?);
    }
    command.env("PYTHONPATH", python_path(scratch.path())?);
    let status = match child::run(&mut command) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: cannot run {}: {error}", arguments.command[0].display());
            drop(scratch);
            // The codes that shells use.
            std::process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        }
    };

    let report = gather(scratch.path());
    drop(scratch);
    if report.as_ref().is_none_or(|report| report.steps == 0) {
        let cause = match &report {
            None => {
                "it never loaded the plug-in, which needs a llama.cpp that is built with shared libraries, or a model in \
                 FreeToken, vLLM or `transformers serve`"
            }
            Some(report) if report.declined.is_empty() && report.notes.is_empty() => {
                "it ran no expert layer from host memory; with a GPU, give llama.cpp --cpu-moe"
            }
            Some(_) => "the lines above say why",
        };
        eprintln!("ftgen: warning: the command ended without using ftgen: {cause}");
    }
    let text = serde_json::to_string_pretty(&report.unwrap_or_default())? + "\n";
    if let Some(Err(error)) = output.map(|output| output.write(text.as_bytes())) {
        eprintln!("ftgen: warning: cannot write {error}");
    }
    child::exit_like(status)
}

pub fn find_plug_in() -> Result<PathBuf> {
    ftgen_core::libraries::installed(PLUG_IN).with_context(|| {
        format!(
            "this installation lacks {PLUG_IN}, the plug-in for llama.cpp. The wheel and the release archive have it. \
             In a checkout, `cargo build --release` builds it into target/release; copy it beside this program"
        )
    })
}

/// The flags that were given, over any options that the environment has already.
fn options_text(options: &Options) -> Result<String> {
    options.isa.as_deref().map(Tier::from_user).transpose()?;
    let inherited = std::env::var("FTGEN_OPTIONS").ok().filter(|text| !text.is_empty()).unwrap_or("{}".into());
    serde_json::from_str::<Options>(&inherited).context("FTGEN_OPTIONS")?;
    let mut members: Map<String, Value> = serde_json::from_str(&inherited).context("FTGEN_OPTIONS")?;
    let (given, usual) = (serde_json::to_value(options)?, serde_json::to_value(Options::default())?);
    let changed = given.as_object().into_iter().flatten().filter(|(name, value)| usual[*name] != **value);
    members.extend(changed.map(|(name, value)| (name.clone(), value.clone())));
    Ok(Value::Object(members).to_string())
}

/// The loader splits the list at spaces and colons, and has no way to quote them.
fn preloads(plug_in: &Path, scratch: &Path) -> Result<OsString> {
    let is_plain = |path: &Path| !path.to_string_lossy().contains([' ', ':', '$']);
    let mut path = plug_in.to_owned();
    if !is_plain(&path) {
        path = scratch.join(PLUG_IN);
        ensure!(is_plain(&path), "neither {} nor the temporary folder can be named in LD_PRELOAD", plug_in.display());
        std::os::unix::fs::symlink(plug_in, &path)?;
    }
    // A sanitizer's runtime must stay first.
    let earlier = var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    Ok(Vec::from_iter(earlier.into_iter().chain([path.into()])).join(":".as_ref()))
}

fn python_path(scratch: &Path) -> Result<OsString> {
    let folder = scratch.join("python");
    std::fs::create_dir(&folder)?;
    std::fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
    let earlier = var_os("PYTHONPATH").filter(|list| !list.is_empty());
    Ok(std::env::join_paths([folder].into_iter().chain(earlier.iter().flat_map(std::env::split_paths)))?)
}

/// The sum of the processes' reports, if any has loaded the plug-in.
fn gather(folder: &Path) -> Option<EngineReport> {
    let files = folder
        .read_dir()
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "json"));
    let reports = files.filter_map(|path| serde_json::from_slice::<EngineReport>(&std::fs::read(path).ok()?).ok());
    reports.reduce(|mut sum, report| {
        sum.steps += report.steps;
        sum.declined.extend(report.declined);
        sum.notes.extend(report.notes);
        sum.instances.extend(report.instances);
        sum
    })
}
