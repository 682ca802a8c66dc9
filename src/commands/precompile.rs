//! Compiles GPU kernels in processes of their own, because NVRTC assembles only one at a time in each.

use std::process::{Command, Stdio};

use anyhow::Result;
use ftgen_codegen::{Key, Schedule};
use ftgen_runtime::Bundle;
use ftgen_runtime::gpu::driver::Target;
use rayon::prelude::*;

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

/// [`in_child`] for each of the keys that NVRTC compiles, in parallel.
pub fn all(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) {
    let is_nvidia = |key: &&Key| Target::parse(&key.target).is_ok_and(|target| target.sm > 0);
    keys.par_iter().with_max_len(1).filter(is_nvidia).for_each(|key| in_child(key, &schedule(key)));
}

/// [`ftgen_codegen::build_bundle`], after [`all`].
pub fn bundle(keys: &[Key], schedule: impl Fn(&Key) -> Schedule + Sync) -> Result<Bundle> {
    all(keys, &schedule);
    Ok(ftgen_codegen::build_bundle(keys, schedule)?)
}
