//! The threads of an engine's OpenMP runtime.
//!
//! They spin for milliseconds after each of the engine's operators, on the very cores that a pool of ours would need.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;

use ftgen_core::os::process::{Library, loaded_library, program};

use crate::Team;

type Entry = unsafe extern "C" fn(*mut c_void);

/// The team of an OpenMP runtime that the process has loaded: GCC's, LLVM's or Intel's.
#[derive(Clone, Copy, Debug)]
pub struct OpenMp {
    /// GCC's entry point, which the others have too.
    parallel: unsafe extern "C" fn(Entry, *mut c_void, c_uint, c_uint),
    most_threads: extern "C" fn() -> c_int,
}

impl OpenMp {
    /// The runtime among the process's global symbols, if there is one.
    pub fn find() -> Option<Self> {
        Self::within(program())
    }

    /// The runtime that a loaded library uses, which need not be among the global symbols.
    pub fn of_library(path: impl AsRef<Path>) -> Option<Self> {
        Self::within(loaded_library(path.as_ref())?)
    }

    fn within(library: Library) -> Option<Self> {
        // SAFETY: these are the functions' signatures, and the library is never closed.
        let found = unsafe {
            Self {
                parallel: *library.get("GOMP_parallel").ok()?,
                most_threads: *library.get("omp_get_max_threads").ok()?,
            }
        };
        std::mem::forget(library);
        Some(found)
    }

    /// The size of the engine's own teams. With any other, GCC's runtime would end or start threads at every step.
    pub fn threads(&self) -> usize {
        (self.most_threads)() as usize
    }
}

impl Team for OpenMp {
    fn run(&self, threads: usize, mut job: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn enter(job: *mut c_void) {
            // SAFETY: it points to `job`, which outlives the team's work.
            unsafe { (*job.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: the call returns when every thread has left `enter`, and the job is `Sync`.
        unsafe { (self.parallel)(enter, (&raw mut job).cast(), threads as c_uint, 0) }
    }
}
