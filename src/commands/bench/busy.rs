//! Notices other programs on our CPUs. Their noise can pass for a gain of several times, so nothing is stored from it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use ftgen_runtime::cpu::topology::System;
use ftgen_runtime::profile::Profile;

/// Linux counts a CPU's time in these, whatever its clock.
const TICKS_PER_SECOND: f64 = 100.0;
/// A shorter span has too few ticks to judge.
const SHORTEST_SPAN: Duration = Duration::from_millis(300);
/// The CPUs' worth that others may take: a desktop's background, and a little for each CPU.
const TOLERATED: (f64, f64) = (0.4, 0.02);

struct Watch {
    since: Instant,
    ticks: i64,
    is_busy: bool,
    stores_anyway: bool,
}

/// The load is the machine's, so one command has one watch.
static WATCH: Mutex<Option<Watch>> = Mutex::new(None);

pub fn start(stores_anyway: bool) {
    let watch = Watch { since: Instant::now(), ticks: System::this().ticks_of_others(), is_busy: false, stores_anyway };
    *WATCH.lock().expect("nothing panics under it") = Some(watch);
}

/// Whether the machine has been busy in any span between two calls. It says so the first time.
pub fn has_been() -> bool {
    let mut watch = WATCH.lock().expect("nothing panics under it");
    let Some(watch) = watch.as_mut() else { return false };
    if !watch.is_busy && watch.since.elapsed() >= SHORTEST_SPAN {
        let system = System::this();
        let (ticks, cpus) = (system.ticks_of_others(), system.allowed.len());
        let taken = (ticks - watch.ticks) as f64 / TICKS_PER_SECOND / watch.since.elapsed().as_secs_f64();
        (watch.since, watch.ticks, watch.is_busy) =
            (Instant::now(), ticks, taken > TOLERATED.0 + TOLERATED.1 * cpus as f64);
        if watch.is_busy {
            let stored = if watch.stores_anyway { "" } else { ", and nothing is stored from them" };
            tracing::warn!(
                "the machine is busy: other programs took {taken:.1} of its {cpus} CPUs. The times are noisy{stored}"
            );
        }
    }
    watch.is_busy
}

/// [`Profile::update`], with what was measured on a quiet machine.
pub fn store(change: impl FnOnce(&mut Profile)) -> Result<()> {
    let stores_anyway =
        WATCH.lock().expect("nothing panics under it").as_ref().is_some_and(|watch| watch.stores_anyway);
    if !has_been() || stores_anyway {
        Profile::update(change)?;
    }
    Ok(())
}
