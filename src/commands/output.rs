//! Results go to standard output, progress to standard error.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string_pretty(report)?);
    Ok(())
}

/// A bar that counts bytes. It shows only on a terminal, and leaves no trace.
pub fn byte_progress(message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {decimal_bytes_per_sec} {eta}");
    ProgressBar::no_length()
        .with_style(style.expect("a valid template"))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}
