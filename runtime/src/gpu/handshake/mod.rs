//! Hands routes to the CPU and takes their rows back, in stream order, without the enqueuing thread's help.

mod mailbox;
pub mod proof;
mod server;

use std::sync::Arc;
use std::time::Duration;

use mailbox::Mailbox;
pub use mailbox::{Capacity, Request};
use server::Server;
pub use server::Work;

use super::driver::{Buffer, DevicePtr, Stream, Until};
use super::step::abi::{Channel, CombineArguments, GATE_OPEN, PublishArguments};
use super::step::{Parts, StepKernels};
use crate::{DeviceStep, Error, Result, Wait};

/// One step is in flight at a time: each publish is followed by a combine, on the same stream.
pub struct Handshake {
    kernels: StepKernels,
    wait: Wait,
    deadline: Duration,
    /// Freeing it waits for the card, so it goes while the server still answers.
    channel: Buffer,
    mailbox: Arc<Mailbox>,
    _server: Server,
}

impl Handshake {
    /// `hidden` has each layer's size, and `wait` is a way that [`proof::choose`] has proved.
    pub fn new(
        kernels: &StepKernels,
        capacity: Capacity,
        hidden: Vec<usize>,
        wait: Wait,
        deadline: Duration,
        work: Work,
    ) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::new(&kernels.device, capacity, hidden)?);
        let channel = kernels.device.zeroed(size_of::<Channel>())?;
        let _server = Server::start(&mailbox, work, deadline)?;
        Ok(Self { kernels: kernels.clone(), wait, deadline, channel, mailbox, _server })
    }

    /// The failure that has ended the handshake, if any.
    pub fn check(&self) -> Result<()> {
        match &*self.mailbox.failure() {
            Some(reason) => Err(Error::Worker(format!("{reason}; outputs that needed the CPU since then are NaN"))),
            None => Ok(()),
        }
    }

    /// The device's address of a word that is set once the GPU has missed an answer.
    pub fn failure_word(&self) -> DevicePtr {
        self.channel.at(std::mem::offset_of!(Channel, failed))
    }

    /// For publish, or for an ensure that publishes. The step must be within the capacity.
    pub fn arguments(&self, layer: usize, step: &DeviceStep, cpu_ids: DevicePtr) -> PublishArguments {
        let Mailbox { memory, gate, header, x, ids, weights, hidden, .. } = &*self.mailbox;
        PublishArguments {
            channel: self.channel.ptr(),
            gate: gate.ptr(),
            doorbell: memory.ptr(),
            header: memory.at(*header),
            host_x: memory.at(*x),
            host_ids: memory.at(*ids),
            host_weights: memory.at(*weights),
            x: step.x.address,
            cpu_ids,
            weights: step.weights.address,
            x_dtype: step.x.dtype as u32,
            weights_dtype: step.weights.dtype as u32,
            layer: layer as u32,
            tokens: step.tokens as u32,
            top_k: step.top_k as u32,
            hidden: hidden[layer] as u32,
        }
    }

    /// Rings the doorbell, unless every one of `cpu_ids` is -1.
    ///
    /// # Safety
    ///
    /// The step is within the capacity, and its arrays and `cpu_ids` outlive the work.
    pub unsafe fn publish(&self, stream: &Stream, layer: usize, step: &DeviceStep, cpu_ids: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.kernels.publish(stream, &self.arguments(layer, step, cpu_ids)) }
    }

    /// Waits for the CPU, and adds up both sides' rows.
    ///
    /// # Safety
    ///
    /// The step is the one that was published, and its arrays and `parts` outlive the work.
    pub unsafe fn combine(&self, stream: &Stream, step: &DeviceStep, parts: &Parts) -> Result<()> {
        let Mailbox { memory, gate, answers, rows, .. } = &*self.mailbox;
        let mut spin_ns = 0;
        match self.wait {
            // The watchdog refuses the request first; this deadline is for a host that has stopped altogether.
            Wait::Spin => spin_ns = u64::try_from((2 * self.deadline).as_nanos()).unwrap_or(u64::MAX),
            Wait::Host => {
                stream.synchronize()?;
                while !self.mailbox.gate_is_open() {
                    std::thread::yield_now();
                }
            }
            // SAFETY: the gate lives as long as the handshake.
            Wait::Stream => unsafe { stream.wait_value(gate.ptr(), Until::Equal(GATE_OPEN)) }?,
        }
        let cpu = CombineArguments {
            channel: self.channel.ptr(),
            answers: memory.at(*answers),
            cpu_rows: memory.at(*rows),
            spin_ns,
            ..CombineArguments::default()
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernels.combine(stream, step, parts, cpu) }
    }
}
