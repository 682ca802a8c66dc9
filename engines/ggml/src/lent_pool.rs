//! A pool of ggml's threads for a program that gives llama.cpp none, as llama-cpp-python does.
//!
//! Without OpenMP, ggml then starts threads for each split. Stock llama.cpp has one split, and we make two for each layer.

use std::ffi::c_int;

use ftgen_core::os::process::forks;

use crate::cpu_backend::{Pool, attach, state_of};
use crate::ggml::{Backend, api};

/// `struct ggml_threadpool_params`, with room to spare.
#[repr(C)]
struct Parameters {
    cores: [bool; 512],
    threads: c_int,
    priority: c_int,
    poll: u32,
    rest: [u8; 4096],
}

/// Threads then spin for a few milliseconds after a split, which spans the gap to the next. The default is 50 times as
/// long, and would keep the cores from another context.
const POLL: u32 = 1;

pub struct LentPool {
    pool: Pool,
    threads: c_int,
    forks: u32,
    free: unsafe extern "C" fn(Pool),
}

/// Gives a CPU backend that has no pool the `lent` one. llama.cpp takes it away again before each graph.
pub fn lend(lent: &mut Option<LentPool>, cpu: Backend, threads: usize) {
    let state = state_of(cpu);
    if !state.pool.is_null() || state.threads as usize != threads || threads == 1 {
        return;
    }
    if lent.as_ref().is_none_or(|lent| lent.threads < state.threads || lent.forks != forks()) {
        *lent = LentPool::new(cpu, state.threads);
    }
    if let Some(lent) = lent {
        // SAFETY: the backend is between two splits, and llama.cpp frees it together with ours, which has the pool.
        unsafe { attach(cpu, lent.pool) }
    }
}

impl LentPool {
    fn new(cpu: Backend, threads: c_int) -> Option<Self> {
        let registry = (api().backend_dev_backend_reg)((api().backend_get_device)(cpu));
        let mut parameters = Parameters { cores: [false; 512], threads: 0, priority: 0, poll: 0, rest: [0; 4096] };
        // SAFETY: these are the functions' signatures, and the parameters are larger than ggml's.
        unsafe {
            let new: unsafe extern "C" fn(&Parameters) -> Pool = registry.function(c"ggml_threadpool_new")?;
            let free = registry.function(c"ggml_threadpool_free")?;
            (api().threadpool_params_init)((&raw mut parameters).cast(), threads);
            // A build may have changed the number of cores, and so the later members' places.
            if parameters.threads == threads {
                parameters.poll = POLL;
            }
            Some(Self { pool: new(&parameters), threads, forks: forks(), free })
        }
    }
}

impl Drop for LentPool {
    fn drop(&mut self) {
        // The child of a fork has none of the threads, and would wait for them forever.
        if self.forks == forks() {
            // SAFETY: no graph is running on it, and none will.
            unsafe { (self.free)(self.pool) }
        }
    }
}
