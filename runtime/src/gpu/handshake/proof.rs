//! Finds a way to wait that works on this driver, by trying: some drivers accept a capture and replay it wrongly.

use std::time::{Duration, Instant};

use super::{Capacity, Handshake, Request};
use crate::gpu::buffers::StepBuffers;
use crate::gpu::driver::Stream;
use crate::gpu::step::abi::{CombineArguments, FROM_GPU};
use crate::gpu::step::{Parts, StepKernels};
use crate::{Error, Result, Wait};

const HIDDEN: usize = 32;
const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Proved {
    /// `None` if the steps need no CPU.
    pub wait: Option<Wait>,
    /// Steps may be captured in a graph.
    pub capturable: bool,
    /// Why each better way was passed over.
    pub fallbacks: Vec<String>,
}

impl Proved {
    /// Refuses a stream that is being captured, unless that is known to work.
    pub fn admit(&self, stream: &Stream) -> Result<()> {
        if self.capturable || !stream.is_capturing()? {
            return Ok(());
        }
        let reason = if self.fallbacks.is_empty() { "the host is to wait".into() } else { self.fallbacks.join("; ") };
        Err(Error::Unavailable(format!("steps cannot be captured in a graph here, so run them directly: {reason}")))
    }
}

/// Tries `wanted` first, and any way that can be captured before any that cannot.
pub fn choose(kernels: &StepKernels, wanted: Option<Wait>) -> Result<Proved> {
    let ways: &[_] = match wanted {
        None => &[None],
        Some(Wait::Stream) => &[Some(Wait::Stream), Some(Wait::Spin), Some(Wait::Host)],
        Some(Wait::Spin) => &[Some(Wait::Spin), Some(Wait::Stream), Some(Wait::Host)],
        Some(Wait::Host) => &[Some(Wait::Host)],
    };
    let mut fallbacks = Vec::new();
    for capturable in [true, false] {
        for &wait in ways.iter().filter(|&&wait| !(capturable && wait == Some(Wait::Host))) {
            match prove(&kernels.apart()?, wait, capturable) {
                Ok(()) => return Ok(Proved { wait, capturable, fallbacks }),
                Err(error) => {
                    let what = wait.map_or("a step".into(), |wait| format!("the `{wait}` wait"));
                    let how = if capturable { "under graph replay" } else { "without a graph" };
                    fallbacks.push(format!("{what} failed its trial {how} ({error})"));
                }
            }
        }
    }
    Err(Error::Device(format!("this GPU cannot run a step: {}", fallbacks.join("; "))))
}

/// Runs a token with a route on each side several times, with new data each time.
fn prove(kernels: &StepKernels, wait: Option<Wait>, captured: bool) -> Result<()> {
    let (device, stream) = (&kernels.device, kernels.device.stream()?);
    let (buffers, gpu_rows) = (StepBuffers::new(device, HIDDEN, 2)?, device.zeroed(8 * HIDDEN)?);
    let (step, sources) = (buffers.step(1, 2), device.upload(&[FROM_GPU as i32, -1])?);
    buffers.weights.write(0, &[1f32, 3.0])?;
    let parts = Parts { hidden: HIDDEN, sources: sources.ptr(), gpu_rows: gpu_rows.ptr(), ..Parts::default() };

    let capacity = Capacity { tokens: 1, routes: 2, hidden: HIDDEN };
    let start = |wait| Handshake::for_rows(kernels, capacity, vec![HIDDEN], wait, DEADLINE, answer_late);
    let handshake = wait.map(start).transpose()?;
    // SAFETY: the buffers outlive the work, which each round waits for.
    let enqueue = || unsafe {
        let Some(handshake) = &handshake else {
            return kernels.combine(&stream, &step, &parts, CombineArguments::default());
        };
        handshake.publish(&stream, 0, &step, sources.ptr())?;
        handshake.combine(&stream, &step, &parts)
    };
    let graph = captured.then(|| stream.capture(enqueue)).transpose()?;

    for (round, cpu_route) in [true, true, false, true].into_iter().enumerate() {
        let cpu_route = cpu_route && handshake.is_some();
        let values: [f32; HIDDEN] = std::array::from_fn(|column| (100 * round + column + 1) as f32);
        buffers.x.write(0, &values)?;
        gpu_rows.write(0, &values)?;
        sources.write(4, &[if cpu_route { 1 } else { -1 }])?;
        // SAFETY: as above.
        let enqueued = graph.as_ref().map_or_else(enqueue, |graph| Ok(unsafe { stream.replay(graph) }?));
        let started = Instant::now();
        while !stream.is_idle()? {
            if started.elapsed() > 3 * DEADLINE {
                // Releasing any of these would wait for the stream, or take away what it may yet use.
                std::mem::forget((graph, handshake, buffers, gpu_rows, sources, stream, kernels.clone()));
                return Err(Error::Device("the stream hung".into()));
            }
            std::thread::yield_now();
        }
        enqueued?;
        if buffers.y.read::<f32>()? != values.map(|value| if cpu_route { 4.0 * value } else { value }) {
            return Err(Error::Device(format!("run {} gave a wrong result", round + 1)));
        }
    }
    Ok(())
}

/// The delay shows up a stream that does not really wait.
fn answer_late(Request { step, rows, .. }: Request) -> Result<()> {
    std::thread::sleep(Duration::from_millis(2));
    rows[HIDDEN..].iter_mut().zip(step.x).for_each(|(row, x)| *row = x * step.weights[1]);
    Ok(())
}
