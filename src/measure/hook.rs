//! Disturbs the CPU side of a hybrid executor.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::gpu::GpuExecutor;
use ftgen_runtime::gpu::host::{CpuSide, OnDisk};
use ftgen_runtime::store::Records;

use crate::{HostStep, Result, Threads};

type Action = Box<dyn FnMut(Duration) + Send>;

/// An action that follows the CPU's share of each step, on the serving thread, and is told how long that took.
#[derive(Clone)]
pub struct CpuHook(Arc<Mutex<Action>>);

impl CpuHook {
    pub fn install(executor: &GpuExecutor, action: impl FnMut(Duration) + Send + 'static) -> Self {
        let hook = Self(Arc::new(Mutex::new(Box::new(action))));
        let mut cpu = executor.host().cpu();
        *cpu = cpu.take().map(|inner| Box::new(Hooked { inner, hook: hook.clone() }) as _);
        hook
    }

    pub fn replace(&self, action: impl FnMut(Duration) + Send + 'static) {
        *self.0.lock().expect("the last action did not panic") = Box::new(action);
    }
}

struct Hooked {
    inner: Box<dyn CpuSide>,
    hook: CpuHook,
}

impl CpuSide for Hooked {
    fn run(
        &mut self,
        disk: OnDisk,
        threads: Threads,
        records: &Records,
        step: &HostStep,
        output: Output,
    ) -> Result<()> {
        let start = Instant::now();
        self.inner.run(disk, threads, records, step, output)?;
        self.hook.0.lock().expect("the last action did not panic")(start.elapsed());
        Ok(())
    }

    fn executor(&mut self) -> &mut CpuExecutor {
        self.inner.executor()
    }
}
