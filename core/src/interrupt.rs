//! Stopping long work early, for a caller that takes its signals only on its own thread, as Python does.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How often the caller is asked. In Python each question takes the interpreter's lock.
pub const PERIOD: Duration = Duration::from_millis(100);

/// What one thread knows of a caller that may want to stop.
#[derive(Clone)]
pub struct Watch {
    stopped: Arc<AtomicBool>,
    /// Only on the caller's own thread: the question, and when it was last put.
    asking: Option<(fn() -> bool, Instant)>,
}

thread_local! {
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

/// Runs `work`, which fails with [`Error::Interrupted`] soon after `wants_to_stop` has returned true.
pub fn watching<T>(wants_to_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Watch>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0.take());
        }
    }
    let watch = Watch { stopped: Arc::default(), asking: Some((wants_to_stop, Instant::now())) };
    let _outer = Restore(WATCH.replace(Some(watch)));
    work()
}

/// This thread's watch, for the threads that work for it.
pub fn shared() -> Option<Watch> {
    WATCH.with_borrow(|watch| Some(Watch { stopped: watch.as_ref()?.stopped.clone(), asking: None }))
}

/// For the rest of this thread's life.
pub fn adopt(watch: Option<Watch>) {
    WATCH.set(watch);
}

/// Long loops call this. It costs a look at the clock, and nothing where nobody watches.
pub fn check() -> Result<()> {
    let due = WATCH.with_borrow_mut(|watch| {
        let watch = watch.as_mut().filter(|watch| !watch.stopped.load(Ordering::Relaxed))?;
        let (question, asked) = watch.asking.as_mut().filter(|(_, asked)| asked.elapsed() > PERIOD)?;
        *asked = Instant::now();
        Some(*question)
    });
    // The question may run any code, so nothing is borrowed meanwhile.
    let wanted = due.is_some_and(|wants_to_stop| wants_to_stop());
    WATCH.with_borrow(|watch| match watch {
        Some(watch) if wanted || watch.stopped.load(Ordering::Relaxed) => {
            watch.stopped.store(true, Ordering::Relaxed);
            Err(Error::Interrupted)
        }
        _ => Ok(()),
    })
}
