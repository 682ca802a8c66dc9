//! `ftgen._native`. It takes addresses, which `ftgen.Experts` has checked against their shapes.

mod feedback;

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, TryLockError};

use ftgen::DeviceArray;
use ftgen::embed::{self, Settings};
use pyo3::prelude::*;

use self::feedback::{interruptible, raise, throttled};

/// (address, dtype number)
type Array = (u64, u32);
/// (tokens, top_k, x, ids, weights, y, the ids' stride, the weights' stride)
type Step = (usize, usize, Array, Array, Array, Array, usize, usize);

fn array((address, dtype): Array) -> ftgen::Result<DeviceArray> {
    embed::dtype(dtype).map(|dtype| DeviceArray { address, dtype })
}

fn arrays(
    (tokens, top_k, x, ids, weights, y, ids_stride, weights_stride): Step,
) -> ftgen::Result<ftgen::Step<'static>> {
    let mut step = ftgen::Step::new(tokens, top_k, array(x)?, array(ids)?, array(weights)?, array(y)?);
    (step.ids_stride, step.weights_stride) = (ids_stride, weights_stride);
    Ok(step)
}

#[pyclass]
struct Handover {
    /// Absent once it is finished.
    inner: Option<ftgen::Handover>,
    settings: Settings,
}

fn finished() -> PyErr {
    raise(ftgen::Error::Input("the hand-over is finished".into()))
}

#[pymethods]
impl Handover {
    #[new]
    fn new(config: Option<&str>, options: &str) -> PyResult<Self> {
        let settings = Settings::parse(options).map_err(raise)?;
        Ok(Self { inner: Some(settings.handover(config).map_err(raise)?), settings })
    }

    fn declare(&mut self, number: usize, layer: &str) -> PyResult<()> {
        let inner = self.inner.as_mut().ok_or_else(finished)?;
        embed::layer_config(layer).and_then(|layer| inner.declare(number, &layer)).map_err(raise)
    }

    fn wants(&self, name: &str) -> PyResult<bool> {
        self.inner.as_ref().ok_or_else(finished)?.wants(name).map_err(raise)
    }

    fn is_router(&self, name: &str) -> PyResult<bool> {
        Ok(self.inner.as_ref().ok_or_else(finished)?.is_router(name))
    }

    fn push(
        &mut self,
        py: Python,
        name: &str,
        kind: &str,
        shape: Vec<usize>,
        address: usize,
        bytes: usize,
    ) -> PyResult<()> {
        let data = match bytes {
            0 => &[][..],
            // SAFETY: the Python class holds a contiguous host array of so many bytes for the whole call.
            _ => unsafe { std::slice::from_raw_parts(address as *const u8, bytes) },
        };
        let inner = self.inner.as_mut().ok_or_else(finished)?;
        py.detach(|| inner.push(name, kind, &shape, data)).map_err(raise)
    }

    fn finish(&mut self, py: Python, progress: Py<PyAny>) -> PyResult<Experts> {
        let (inner, settings) = (self.inner.take().ok_or_else(finished)?, &self.settings);
        interruptible(py, || settings.load_with_progress(&inner.finish()?, &throttled(&progress))).map(Experts::from)
    }
}

/// Why the layer cannot run in this format, if it cannot.
#[pyfunction]
fn refusal(layer: &str, format: &str) -> PyResult<Option<String>> {
    Ok(embed::layer_config(layer).map_err(raise)?.supports(format).err().map(|error| error.to_string()))
}

#[pyclass(frozen)]
struct Experts {
    inner: Mutex<ftgen::Experts>,
    /// This process was forked during another thread's call, which will never end here.
    is_torn: AtomicBool,
}

impl From<ftgen::Experts> for Experts {
    fn from(experts: ftgen::Experts) -> Self {
        Self { inner: Mutex::new(experts), is_torn: AtomicBool::new(false) }
    }
}

impl Experts {
    /// Runs a call with the GIL released, one thread at a time.
    fn with<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut ftgen::Experts) -> ftgen::Result<T> + Send,
    ) -> PyResult<T> {
        let poisoned = |_| ftgen::Error::Worker("an earlier call panicked; load the experts again".into());
        if self.is_torn.load(Ordering::Relaxed) {
            return Err(raise(ftgen::Error::Worker(
                "another thread was using the experts at a fork; load them again".into(),
            )));
        }
        interruptible(py, || call(&mut *self.inner.lock().map_err(poisoned)?))
    }
}

#[pymethods]
impl Experts {
    #[new]
    fn new(py: Python, model: &str, options: &str, progress: Py<PyAny>) -> PyResult<Self> {
        let settings = Settings::parse(options).map_err(raise)?;
        interruptible(py, || settings.load_with_progress(&settings.open(model)?, &throttled(&progress))).map(Self::from)
    }

    fn after_fork(&self) {
        self.is_torn.fetch_or(matches!(self.inner.try_lock(), Err(TryLockError::WouldBlock)), Ordering::Relaxed);
    }

    fn layers(&self, py: Python) -> PyResult<String> {
        self.with(py, |experts| Ok(embed::to_json(&experts.layers())))
    }

    fn report(&self, py: Python) -> PyResult<String> {
        self.with(py, |experts| Ok(embed::to_json(&experts.report()?)))
    }

    fn forward(&self, py: Python, layer: usize, step: Step, threads: Option<usize>) -> PyResult<()> {
        self.with(py, |experts| {
            let mut step = arrays(step)?;
            step.threads.count = threads;
            // SAFETY: the Python class holds host arrays of these shapes and strides for the whole call.
            unsafe { experts.run(layer, &step) }
        })
    }

    fn submit(&self, py: Python, layer: usize, step: Step, stream: usize, wait: bool) -> PyResult<()> {
        self.with(py, |experts| {
            let stream = stream as *mut c_void;
            // SAFETY: the Python class passes tensors of these shapes and torch's current stream, and torch frees
            // memory in stream order.
            unsafe {
                experts.start(layer, &arrays(step)?, stream)?;
                if wait { experts.wait(stream) } else { Ok(()) }
            }
        })
    }

    fn wait(&self, py: Python, stream: usize) -> PyResult<()> {
        // SAFETY: the Python class passes the stream of the pending step.
        self.with(py, |experts| unsafe { experts.wait(stream as *mut c_void) })
    }

    fn prefetch(&self, py: Python, layer: usize, ids: Vec<i32>) -> PyResult<()> {
        self.with(py, |experts| experts.prefetch(layer, &ids))
    }

    fn start_prefetch(&self, py: Python, layer: usize, ids: Array, count: usize, stream: usize) -> PyResult<()> {
        // SAFETY: as for `submit`.
        self.with(py, |experts| unsafe { experts.start_prefetch(layer, array(ids)?, count, stream as *mut c_void) })
    }

    fn check(&self, py: Python) -> PyResult<()> {
        self.with(py, ftgen::Experts::check)
    }

    fn resize_cache(&self, py: Python, slots: usize) -> PyResult<()> {
        self.with(py, |experts| experts.resize_cache(slots))
    }

    fn save_usage(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.with(py, |experts| experts.save_usage(path))
    }
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(refusal, module)?)?;
    module.add_function(wrap_pyfunction!(feedback::take_warnings, module)?)?;
    feedback::collect_warnings();
    module.add_class::<Handover>()?;
    module.add_class::<Experts>()
}
