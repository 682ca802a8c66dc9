//! Compiles GPU kernels in processes of their own, because NVRTC assembles only one at a time in each.

use std::process::{Command, Stdio};

use anyhow::Result;
use ftgen_codegen::{Key, Schedule};

#[derive(clap::Args)]
pub struct Arguments {
    /// As JSON
    key: String,
    schedule: Schedule,
}

pub fn run(Arguments { key, schedule }: Arguments) -> Result<()> {
    Ok(ftgen_codegen::build_unit(&serde_json::from_str(&key)?, &schedule).map(drop)?)
}

/// Leaves the unit in the kernel cache. If that fails, the caller's own build does the work or reports the cause.
pub fn in_child(key: &Key, schedule: &Schedule) {
    let child = || {
        let arguments = ["precompile".into(), serde_json::to_string(key)?, schedule.to_string()];
        Command::new(std::env::current_exe()?).args(arguments).stderr(Stdio::null()).status()
    };
    if let Err(error) = child() {
        tracing::debug!("cannot start a compiler process: {error}");
    }
}
