//! Times fetches, copies and handshakes between the host and the GPU.

use std::sync::Arc;
use std::time::Duration;

use ftgen_core::abi::step::FetchArguments;
use ftgen_runtime::gpu::buffers::StepBuffers;
use ftgen_runtime::gpu::driver::{Buffer, Graph, Stream, Transfer};
use ftgen_runtime::gpu::handshake::{Capacity, Handshake, Request, proof};
use ftgen_runtime::gpu::pinning::Pinned;
use ftgen_runtime::gpu::step::{Parts, StepKernels};
use ftgen_runtime::store::Records;
use ftgen_runtime::{Error, Result, Wait};

/// A timed pass moves about this much, which takes 10 ms on PCIe 4.
const PASS_BYTES: usize = 256 << 20;

/// Moves a layer's records over and over. Rates are in GB/s of record bytes, for one pass.
pub struct Link {
    kernels: StepKernels,
    stream: Stream,
    slots: Buffer,
    pinned: Pinned,
}

impl Link {
    pub fn new(kernels: &StepKernels, records: &Arc<Records>) -> Result<Self> {
        let (device, record_bytes) = (&kernels.device, records.layout.bytes);
        let slots = device.allocate((PASS_BYTES / record_bytes).max(8).min(records.owned.len()) * record_bytes)?;
        Ok(Self { kernels: kernels.clone(), stream: device.stream()?, slots, pinned: Pinned::new(kernels, records)? })
    }

    /// The fetch kernel, with so many experts a launch.
    pub fn fetch_gbps(&self, experts: usize) -> Result<f64> {
        let (experts, launches, record_bytes) = self.pass(experts);
        let list = |launch| {
            let moves = (launch * experts..(launch + 1) * experts).map(|record| [record as u32; 2]);
            [[experts as u32, 0]].into_iter().chain(moves).flatten()
        };
        let lists = self.kernels.device.upload(&(0..launches).flat_map(list).collect::<Vec<_>>())?;
        let (host, cache, record_words) = (self.pinned.address(), self.slots.ptr(), (record_bytes / 16) as u32);
        let time = time_chain(&self.stream, launches, |launch| {
            let fetches = lists.at(launch * 8 * (1 + experts));
            let arguments = FetchArguments { fetches, host, cache, balance: 0, record_words, staged: 0 };
            // SAFETY: the lists stay within the records and the slots, which outlive the wait.
            unsafe { self.kernels.fetch(&self.stream, &arguments) }
        })?;
        Ok(gbps(experts * record_bytes, time))
    }

    /// The driver's linear copy to the GPU, of so many experts at a time.
    pub fn copy_gbps(&self, experts: usize) -> Result<f64> {
        let (experts, copies, record_bytes) = self.pass(experts);
        let bytes = experts * record_bytes;
        let time = time_chain(&self.stream, copies, |copy| {
            let (to, from) = (self.slots.at(copy * bytes), self.pinned.records.bytes()[copy * bytes..].as_ptr());
            // SAFETY: both ranges exist and outlive the wait.
            Ok(unsafe { self.stream.copy(Transfer::ToDevice { to, from }, bytes) }?)
        })?;
        Ok(gbps(bytes, time))
    }

    /// (experts a move, moves, bytes of a record)
    fn pass(&self, experts: usize) -> (usize, usize, usize) {
        let record_bytes = self.pinned.records.layout.bytes;
        let slots = self.slots.bytes() / record_bytes;
        let experts = experts.clamp(1, slots);
        (experts, slots / experts, record_bytes)
    }
}

/// Each round's time from publish to the end of combine, for one token with one route on a CPU that only copies it. Also
/// returns the way of waiting that was used.
pub fn round_trips(kernels: &StepKernels, hidden: usize, wait: Wait, rounds: usize) -> Result<(Vec<Duration>, Wait)> {
    const TRIPS: usize = 100;
    let (device, stream) = (&kernels.device, kernels.device.stream()?);
    let proved = proof::choose(kernels, Some(wait))?;
    if !proved.capturable {
        return Err(Error::Unavailable("the handshake cannot be timed without graphs".into()));
    }
    let (wait, capacity) = (proved.wait.unwrap_or(wait), Capacity { tokens: 1, routes: 1, hidden });
    let echo = |request: Request| {
        request.rows.copy_from_slice(request.step.x);
        Ok(())
    };
    let handshake = Handshake::for_rows(kernels, capacity, vec![hidden], wait, Duration::from_secs(5), echo)?;
    let buffers = StepBuffers::new(device, hidden, 1)?;
    buffers.ids.write(0, &[0])?;
    buffers.weights.write(0, &[1f32])?;
    buffers.x.write(0, &vec![1f32; hidden])?;
    buffers.y.write(0, &vec![0f32; hidden])?;
    let step = buffers.step(1, 1);
    let parts = Parts { hidden, sources: step.ids.address, ..Parts::default() };
    // SAFETY: the buffers outlive the wait.
    let trip = |_| unsafe {
        handshake.publish(&stream, 0, &step, parts.sources)?;
        handshake.combine(&stream, &step, &parts)
    };
    let times = (0..rounds).map(|_| time_chain(&stream, TRIPS, trip)).collect::<Result<_>>()?;
    if buffers.y.read::<f32>()? != vec![(2 * TRIPS * rounds) as f32; hidden] {
        return Err(Error::Device("the handshake lost an answer".into()));
    }
    Ok((times, wait))
}

/// The card's time for a replay of a graph.
///
/// # Safety
///
/// What the graph uses is still there.
pub unsafe fn time_replay(stream: &Stream, graph: &Graph) -> Result<Duration> {
    // SAFETY: the caller's promise; the timing waits for the replay.
    Ok(stream.time(|| unsafe { stream.replay(graph) })?)
}

/// The time of one link of a captured chain, in the second of two replays.
fn time_chain(stream: &Stream, links: usize, enqueue: impl FnMut(usize) -> Result<()>) -> Result<Duration> {
    let graph = stream.capture(|| (0..links).try_for_each(enqueue))?;
    // SAFETY: what the closure used is borrowed for this call.
    unsafe {
        stream.replay(&graph)?;
        Ok(time_replay(stream, &graph)? / links as u32)
    }
}

fn gbps(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e9
}
