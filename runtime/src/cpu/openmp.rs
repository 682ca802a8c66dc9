//! The threads of an engine's OpenMP runtime.
//!
//! They spin for milliseconds after each of the engine's operators, on the very cores that a pool of ours would need.

use std::ffi::{c_int, c_uint, c_void};

type Entry = unsafe extern "C" fn(*mut c_void);

/// GCC's entry points, which LLVM's and Intel's runtimes have too.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: unsafe extern "C" fn(Entry, *mut c_void, c_uint, c_uint),
    thread_number: extern "C" fn() -> c_int,
    most_threads: extern "C" fn() -> c_int,
}

impl OpenMp {
    /// The runtime that the process has loaded already, if any.
    pub fn find() -> Option<Self> {
        let process = libloading::os::unix::Library::this();
        // SAFETY: these are the functions' signatures. An OpenMP runtime that has started threads is never unloaded.
        unsafe {
            Some(Self {
                parallel: *process.get("GOMP_parallel").ok()?,
                thread_number: *process.get("omp_get_thread_num").ok()?,
                most_threads: *process.get("omp_get_max_threads").ok()?,
            })
        }
    }

    /// The size of the engine's own teams. With any other, GCC's runtime would end or start threads at every step.
    pub fn threads(&self) -> usize {
        (self.most_threads)() as usize
    }

    /// Calls `work(index)` on at most so many threads, of which this one is 0. `work` must not unwind.
    pub fn run(&self, threads: usize, work: impl Fn(usize) + Sync) {
        unsafe extern "C" fn enter(job: *mut c_void) {
            // SAFETY: it points to `job` below, which outlives the team's work.
            unsafe { (*job.cast::<&(dyn Fn() + Sync)>())() }
        }
        let mut job: &(dyn Fn() + Sync) = &|| work((self.thread_number)() as usize);
        // SAFETY: the call returns when every thread has left `enter`, and the job is `Sync`.
        unsafe { (self.parallel)(enter, (&raw mut job).cast(), threads as c_uint, 0) }
    }
}
