//! `ftgen pack`: the packed experts as one file that processes map and share.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ftgen_core::Size;
use ftgen_core::output::Output;
use ftgen_formats::RecordLayout;

use super::arguments::ModelArguments;
use super::output::{byte_progress, print_json};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The packed file to write
    #[arg(short, long, value_name = "FILE", help_heading = None::<&str>)]
    output: PathBuf,
    /// Print the report as JSON
    #[arg(long, help_heading = None::<&str>)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Report {
    output: String,
    layers: usize,
    bytes: u64,
    /// Reading, packing and writing; not downloading.
    seconds: f64,
    gbps: f64,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let model = arguments.model.open()?;
    let layers = model.layers();
    // A bad path is better found before the download.
    let is_stream = Output::new(&arguments.output, &model.own_files())?.file().is_none();
    let bar = byte_progress("downloading");
    model.download(&layers.iter().map(|layer| layer.number).collect::<Vec<_>>(), &|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?;
    drop(bar);

    let bar = byte_progress("packing");
    bar.set_length(layers.iter().map(|layer| (layer.spec.experts * RecordLayout::new(&layer.spec).bytes) as u64).sum());
    let start = Instant::now();
    let bytes = model.write_packed(&arguments.output, &|bytes| bar.inc(bytes))?;
    drop(bar);

    let (output, seconds) = (arguments.output.display().to_string(), start.elapsed().as_secs_f64());
    let report = Report { output, layers: layers.len(), bytes, seconds, gbps: bytes as f64 / seconds / 1e9 };
    // The stream may be this very output.
    if is_stream && is_standard_output(&arguments.output) {
        return Ok(());
    }
    if arguments.json {
        return print_json(&report);
    }
    println!("Packed {} into {} in {seconds:.1} s ({:.2} GB/s)", Size(bytes), report.output, report.gbps);
    Ok(())
}

fn is_standard_output(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(path) == identity("/dev/stdout".as_ref())
}
