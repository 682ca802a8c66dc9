//! `ftgen bench`: one file a benchmark, and what they share with `ftgen tune`.

pub mod busy;
mod bw;
mod bw_report;
mod cache;
mod ceiling;
mod decode;
mod guesses;
mod layer;
pub mod link;
pub mod measure;
pub mod one_token;
pub mod plot;
pub mod prefill;
pub mod replay;
pub mod resident;
mod step;
pub mod table;
mod tokens;
pub mod trace;
mod transfers;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ftgen_codegen::{Key, Schedule};
use ftgen_runtime::Bundle;
use ftgen_runtime::profile::{Hardware, Profile};

use super::output::print_json;
use super::precompile;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// The CPU kernels against the memory's ceiling and the link, and the verdict for `--backend auto`
    Bw(bw::Arguments),
    /// Grouped GEMM strategies, whole layers on long batches, and streaming
    Prefill(prefill::Arguments),
    /// All expert layers, token after token, on each backend
    Decode(Box<decode::Arguments>),
    /// A trace's hit rate under the GPU cache's policies; needs no GPU
    Cache(cache::Arguments),
    /// Ensure, the handshake and fetch, each by itself
    Step(step::Arguments),
    /// The GPU's decode kernels on one resident layer
    Layer(layer::Arguments),
}

impl Benchmark {
    pub fn run(self) -> Result<()> {
        match &self {
            // It counts, and takes no times.
            Self::Cache(_) => {}
            other => busy::start(matches!(other, Self::Bw(arguments) if arguments.even_if_busy)),
        }
        match self {
            Self::Bw(arguments) => bw::run(arguments),
            Self::Prefill(arguments) => prefill::run(arguments),
            Self::Decode(arguments) => decode::run(*arguments),
            Self::Cache(arguments) => cache::run(arguments),
            Self::Step(arguments) => step::run(arguments),
            Self::Layer(arguments) => layer::run(arguments),
        }
    }
}

/// The flags of every command that measures.
#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Common {
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = plot::destination)]
    pub plot: Option<PathBuf>,
    /// Override the schedule, as in `knob=value,knob=value`
    #[arg(long, hide = true, default_value = "")]
    pub set: Schedule,
}

impl Common {
    /// Builds the kernels as they would be served, with the profile's schedules, and then `--set`.
    pub fn bundle(&self, keys: &[Key], hardware: &Hardware) -> Result<Bundle> {
        self.bundle_with(keys, hardware, &Schedule::default())
    }

    fn bundle_with(&self, keys: &[Key], hardware: &Hardware, variant: &Schedule) -> Result<Bundle> {
        let mut set = self.set.0.clone();
        set.extend(variant.0.clone());
        let known: Vec<_> = keys.iter().flat_map(ftgen_codegen::knobs).map(|knob| knob.name).collect();
        for name in set.keys() {
            ensure!(known.contains(&name.as_str()), "these kernels have no knob {name}, only {}", known.join(", "));
        }
        let profile = Profile::load();
        let schedule = |key: &Key| {
            Schedule(Schedule::stored(profile.schedule(key, hardware), key).0.into_iter().chain(set.clone()).collect())
        };
        precompile::bundle(keys, schedule)
    }

    /// Prints the report as JSON or the tables under the hardware's name, and draws the charts if asked to.
    pub fn finish(
        &self,
        hardware: impl std::fmt::Display,
        report: &impl serde::Serialize,
        tables: &[table::Table],
        charts: &[plot::Chart],
    ) -> Result<()> {
        let is_busy = busy::has_been();
        if self.json {
            let mut report = serde_json::to_value(report)?;
            if let Some(members) = report.as_object_mut() {
                members.insert("busy".into(), is_busy.into());
            }
            print_json(&report)?;
        } else {
            println!("{hardware}");
            tables.iter().for_each(|table| print!("\n{table}"));
        }
        self.plot.iter().try_for_each(|path| plot::write(path, &hardware.to_string(), charts))
    }
}
