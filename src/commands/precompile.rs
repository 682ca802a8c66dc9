//! Compiles GPU kernels in processes of their own, because NVRTC assembles only one at a time in each.

use std::process::{Command, Stdio};

use anyhow::Result;
use ftgen_codegen::{Key, Schedule};
use ftgen_runtime::Bundle;
use ftgen_runtime::bundle::Unit;
use ftgen_runtime::gpu::driver::Target;
use rayon::prelude::*;

use super::output::count_progress;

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

/// Builds each key with `build`, in parallel and with progress.
pub fn bundle_by(
    keys: &[Key],
    schedule: impl Fn(&Key) -> Schedule + Sync,
    build: impl Fn(&Key, &Schedule) -> ftgen::Result<Unit> + Sync,
) -> Result<Bundle> {
    let progress = count_progress("compiling kernels", keys.len());
    let unit = |key: &Key| {
        let schedule = schedule(key);
        if Target::parse(&key.target).is_ok_and(|target| target.sm > 0) {
            in_child(key, &schedule);
        }
        build(key, &schedule).inspect(|_| progress.inc(1))
    };
    Ok(Bundle { units: keys.par_iter().with_max_len(1).map(unit).collect::<Result<_, _>>()? })
}

pub fn bundle(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) -> Result<Bundle> {
    bundle_by(keys, schedule, ftgen_codegen::build_unit)
}
