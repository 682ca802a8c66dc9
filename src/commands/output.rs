//! Results go to standard output, progress to standard error.

use std::io::Write;
use std::time::Duration;

use ftgen::Progress;
use ftgen_core::Size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Between the lines that stand in for a bar where there is no terminal.
const LINE_PERIOD: Duration = Duration::from_secs(5);

/// Ends the process if the text cannot be written.
pub fn write(text: std::fmt::Arguments) {
    let mut output = std::io::stdout().lock();
    if let Err(error) = output.write_fmt(text).and_then(|()| output.flush()) {
        eprintln!("error: cannot write the output: {error}");
        std::process::exit(1);
    }
}

pub fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string_pretty(report)?);
    Ok(())
}

/// The library's messages name its options, each of which is a flag here.
pub fn with_flags(message: &str) -> String {
    let mut parts = message.split("the option `");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |text, part| {
        let (name, rest) = part.split_once('`').unwrap_or((part, ""));
        format!("{text}--{}{rest}", name.replace('_', "-"))
    })
}

/// A bar on a terminal, which leaves no trace. Elsewhere, work that takes long prints a line now and then.
fn bar(message: &'static str, figures: &str, in_a_line: fn(u64) -> String) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {figures} {{elapsed}}")).expect("a valid template");
    let bar = ProgressBar::no_length().with_style(style).with_message(message).with_finish(ProgressFinish::AndClear);
    let (watched, is_hidden) = (bar.downgrade(), bar.is_hidden());
    // Without a thread there is no progress between steps, and no harm.
    let _ = std::thread::Builder::new().spawn(move || {
        loop {
            std::thread::sleep(if is_hidden { LINE_PERIOD } else { Duration::from_secs(1) });
            let Some(bar) = watched.upgrade().filter(|bar| !bar.is_finished()) else { break };
            match bar.length().filter(|&total| bar.position() < total) {
                Some(total) if is_hidden => {
                    eprintln!("{}: {} of {}", bar.message(), in_a_line(bar.position()), in_a_line(total))
                }
                Some(_) => bar.tick(),
                None => {}
            }
        }
    });
    bar
}

pub fn byte_progress(message: &'static str) -> ProgressBar {
    bar(message, "{binary_bytes}/{binary_total_bytes} {decimal_bytes_per_sec}", |bytes| Size(bytes).to_string())
}

pub fn count_progress(message: &'static str, total: usize) -> ProgressBar {
    let bar = bar(message, "{pos}/{len}", |count| count.to_string());
    bar.set_length(total as u64);
    bar
}

/// Shows the runtime's downloading and loading.
pub fn load_progress() -> impl Fn(Progress) + Sync {
    let bar = byte_progress("");
    move |Progress { stage, done, total, .. }| {
        bar.set_message(stage);
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// Shows how many kernels are ready, of how many.
pub fn compile_progress() -> impl Fn(usize, usize) + Sync {
    let bar = count_progress("compiling kernels", 0);
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}
