//! Threads for one piece of loading. rayon's global pool would outlive it, ignore the caller's cores, and hang after a fork.

use std::sync::mpsc::{RecvTimeoutError, channel};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::interrupt;
use crate::os::threads::bind_thread;
use crate::os::topology::System;

/// Runs `work` so that its parallel iterators use so many new threads on these CPUs, which end with it. On a thread of
/// a pool, it uses that pool.
pub fn run_on<T: Send>(threads: usize, cpus: &[usize], work: impl FnOnce() -> T + Send) -> T {
    if rayon::current_thread_index().is_some() {
        return work();
    }
    let (watch, mut work) = (interrupt::shared(), Some(work));
    let serve = |thread: ThreadBuilder| {
        bind_thread(cpus);
        interrupt::adopt(watch.clone());
        thread.run();
    };
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("ftgen-load-{index}"));
    builder.build_scoped(serve, |pool| wait_for(pool, work.take().expect("it runs once"))).unwrap_or_else(|cause| {
        tracing::debug!("loading on the caller's thread alone: {cause}");
        let alone = ThreadPoolBuilder::new().num_threads(1).use_current_thread().build();
        alone.expect("this starts no thread").install(work.expect("no pool has run it"))
    })
}

/// [`run_on`] every CPU that the process may use.
pub fn run<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let cpus = System::this().allowed;
    run_on(cpus.len(), &cpus, work)
}

/// Meanwhile this thread is free to notice an interrupt.
fn wait_for<T: Send>(pool: &ThreadPool, work: impl FnOnce() -> T + Send) -> T {
    let (sender, receiver) = channel();
    let result = pool.in_place_scope(|scope| {
        scope.spawn(move |_| _ = sender.send(work()));
        loop {
            match receiver.recv_timeout(interrupt::PERIOD) {
                Err(RecvTimeoutError::Timeout) => _ = interrupt::check(),
                ended => break ended.ok(),
            }
        }
    });
    result.expect("the scope passes a panic on")
}
