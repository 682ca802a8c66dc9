//! What passes between long native calls and Python: Ctrl-C one way, progress and warnings the other.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Instant;

use ftgen_core::interrupt;
use pyo3::prelude::*;

mod raised {
    pyo3::import_exception!(ftgen._errors, Error);
    pyo3::import_exception!(ftgen._errors, InputError);
}

thread_local! {
    /// What a signal's handler has raised during this thread's call.
    static SIGNALLED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Logged, and not yet given to Python. The threads that log may not take the interpreter's lock.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn raise(error: ftgen::Error) -> PyErr {
    match error {
        ftgen::Error::Input(message) => raised::InputError::new_err(message),
        error => raised::Error::new_err(error.to_string()),
    }
}

/// Runs a call without the interpreter's lock, and lets Python's signal handlers stop it.
pub fn interruptible<T: Send>(py: Python, call: impl FnOnce() -> ftgen::Result<T> + Send) -> PyResult<T> {
    fn wants_to_stop() -> bool {
        Python::attach(|py| py.check_signals()).map_err(|error| SIGNALLED.set(Some(error))).is_err()
    }
    let result = py.detach(|| interrupt::watching(wants_to_stop, call));
    SIGNALLED.take().map_or_else(|| result.map_err(raise), Err)
}

/// Calls `show(stage, done, total)` a few times a second, and at the end of each stage.
pub fn throttled(show: &Py<PyAny>) -> impl Fn(&'static str, u64, u64) + Sync {
    let last = Mutex::new(Instant::now());
    move |stage, done, total| {
        let mut last = last.lock().expect("nothing panics under it");
        if done == 0 || done == total || last.elapsed() > interrupt::PERIOD {
            *last = Instant::now();
            Python::attach(|py| {
                show.call1(py, (stage, done, total)).map_or_else(|error| error.write_unraisable(py, None), drop)
            });
        }
    }
}

struct Queue;

impl std::io::Write for Queue {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        WARNINGS.lock().expect("nothing panics under it").push(String::from_utf8_lossy(line).trim().into());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn collect_warnings() {
    let lines = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).without_time().with_level(false);
    // Only a second import can have set one already.
    let _ = lines.with_target(false).with_writer(|| Queue).try_init();
}

#[pyfunction]
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock().expect("nothing panics under it"))
}
