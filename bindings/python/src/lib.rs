//! `ftgen._native`. It takes addresses, which `ftgen.Experts` has checked against their shapes.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::Mutex;

use ftgen::{DeviceArray, DeviceStep, embed};
use pyo3::prelude::*;

/// (address, dtype number)
type Array = (u64, u32);
/// (tokens, top_k, x, ids, weights, y)
type Step = (usize, usize, Array, Array, Array, Array);

mod raised {
    pyo3::import_exception!(ftgen._errors, Error);
    pyo3::import_exception!(ftgen._errors, InputError);
}

fn raise(error: ftgen::Error) -> PyErr {
    match error {
        ftgen::Error::Input(message) => raised::InputError::new_err(message),
        error => raised::Error::new_err(error.to_string()),
    }
}

fn arrays((tokens, top_k, x, ids, weights, y): Step) -> ftgen::Result<DeviceStep> {
    let array = |(address, dtype)| embed::dtype(dtype).map(|dtype| DeviceArray { address, dtype });
    Ok(DeviceStep { tokens, top_k, x: array(x)?, ids: array(ids)?, weights: array(weights)?, y: array(y)? })
}

#[pyclass(frozen)]
struct Experts(Mutex<ftgen::Experts>);

impl Experts {
    /// Runs a call with the GIL released, one thread at a time.
    fn with<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut ftgen::Experts) -> ftgen::Result<T> + Send,
    ) -> PyResult<T> {
        let poisoned = |_| ftgen::Error::Worker("an earlier call panicked; load the experts again".into());
        py.detach(|| call(&mut *self.0.lock().map_err(poisoned)?)).map_err(raise)
    }
}

#[pymethods]
impl Experts {
    #[new]
    fn new(py: Python, model: &str, options: &str) -> PyResult<Self> {
        py.detach(|| embed::load(model, options)).map(|experts| Self(Mutex::new(experts))).map_err(raise)
    }

    fn layers(&self, py: Python) -> PyResult<String> {
        self.with(py, |experts| Ok(embed::to_json(&experts.layers())))
    }

    fn report(&self, py: Python) -> PyResult<String> {
        self.with(py, |experts| Ok(embed::to_json(&experts.report()?)))
    }

    fn forward(&self, py: Python, layer: usize, step: Step) -> PyResult<()> {
        // SAFETY: the Python class holds contiguous host arrays of these shapes for the whole call.
        self.with(py, |experts| unsafe { embed::forward_host(experts, layer, &arrays(step)?) })
    }

    fn submit(&self, py: Python, layer: usize, step: Step, stream: usize, wait: bool) -> PyResult<()> {
        self.with(py, |experts| {
            let stream = stream as *mut c_void;
            // SAFETY: the Python class passes tensors of these shapes and torch's current stream, and torch frees
            // memory in stream order.
            unsafe {
                experts.submit(layer, &arrays(step)?, stream)?;
                if wait { experts.wait(stream) } else { Ok(()) }
            }
        })
    }

    fn wait(&self, py: Python, stream: usize) -> PyResult<()> {
        // SAFETY: the Python class passes the stream of the pending step.
        self.with(py, |experts| unsafe { experts.wait(stream as *mut c_void) })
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
    module.add_class::<Experts>()
}
