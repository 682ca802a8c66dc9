//! Results go to standard output, progress to standard error.

use ftgen::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string_pretty(report)?);
    Ok(())
}

/// Bars show only on a terminal, and leave no trace.
fn bar(message: &'static str, figures: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {figures} {{eta}}")).expect("a valid template");
    ProgressBar::no_length().with_style(style).with_message(message).with_finish(ProgressFinish::AndClear)
}

pub fn byte_progress(message: &'static str) -> ProgressBar {
    bar(message, "{binary_bytes}/{binary_total_bytes} {decimal_bytes_per_sec}")
}

pub fn count_progress(message: &'static str, total: usize) -> ProgressBar {
    let bar = bar(message, "{pos}/{len}");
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
