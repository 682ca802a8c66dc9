//! A ggml backend that takes each layer's expert block from llama.cpp as one step. `docs/llama-cpp.md` describes it.
//!
//! ```text
//! loading:   claims (which weights) -> buffers (where they lie)
//! a graph:   claims (which nodes)   -> block (what they compute) -> layers (what is known of each)
//! a split:   backend -> instance (ftgen's experts), on team or card; or else ggml's own code, through staging
//! ```

mod backend;
mod block;
mod buffers;
mod card;
mod claims;
mod cpu_backend;
mod devices;
mod fit;
mod ggml;
mod hook;
mod instance;
mod kernels;
mod layer;
mod layers;
mod lent_pool;
mod moved;
mod origin;
mod packed_copy;
mod repacked;
mod report;
mod rivals;
mod room;
mod router;
mod staging;
mod team;
mod vacancy;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ftgen::Options;
use ggml::{Registry, api};

static OPTIONS: OnceLock<Options> = OnceLock::new();
/// ggml has been offered the plug-in, whatever came of it.
static OFFERED: AtomicBool = AtomicBool::new(false);

/// The user's, from `FTGEN_OPTIONS`.
fn options() -> &'static Options {
    OPTIONS.get().expect("the plug-in has started")
}

/// A panic must not cross into C, where it would abort the engine.
fn guard<T>(failed: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(failed)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start() -> Result<Registry, String> {
    let text = std::env::var("FTGEN_OPTIONS").ok().filter(|text| !text.is_empty());
    let options =
        serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| format!("FTGEN_OPTIONS: {error}"))?;
    OPTIONS.get_or_init(|| options);
    ggml::open()?;
    Ok(devices::registry())
}

/// What ggml calls in a library that `GGML_BACKEND_PATH` or `ggml_backend_load` names. Null declines.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<Registry> {
    static STARTED: OnceLock<Option<Registry>> = OnceLock::new();
    OFFERED.store(true, Ordering::Relaxed);
    guard(None, || {
        *STARTED.get_or_init(|| {
            report::begin();
            start().inspect_err(|reason| report::note(format!("stays out: {reason}"))).ok()
        })
    })
}

/// Stands in for ggml's own where this library is preloaded. Builds with linked backends never read
/// `GGML_BACKEND_PATH`, but every llama.cpp counts the backends before it loads a model.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_reg_count() -> usize {
    guard(0, || {
        let Some(count) = ggml::own_registry_count() else { return 0 };
        // With no backend yet, llama.cpp is about to load them all, and ours must come after the GPU's.
        if count() > 0
            && !OFFERED.load(Ordering::Relaxed)
            && ggml::has_cpu()
            && let Some(registry) = ggml_backend_init()
        {
            (api().backend_register)(registry);
        }
        count()
    })
}
