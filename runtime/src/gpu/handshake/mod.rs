//! Hands routes to the CPU and takes their rows back, in stream order, without the enqueuing thread's help.

mod mailbox;
pub mod proof;
mod server;

use std::sync::Arc;
use std::time::Duration;

use mailbox::Mailbox;
pub use mailbox::{Capacity, Request, StagingRequest};
pub use server::Sideline;
use server::{Server, Work};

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
    server: Server,
}

impl Handshake {
    /// One whose CPU computes routes. `hidden` has each layer's size, and `wait` is a way that [`proof::choose`] has
    /// proved.
    pub fn for_rows(
        kernels: &StepKernels,
        capacity: Capacity,
        hidden: Vec<usize>,
        wait: Wait,
        deadline: Duration,
        compute: impl FnMut(Request<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::new(kernels, capacity, hidden, wait, deadline, Work::Rows(Box::new(compute)))
    }

    /// One whose CPU copies up to `fetches` records of one of so many layers.
    pub fn for_staging(
        kernels: &StepKernels,
        fetches: usize,
        layers: usize,
        wait: Wait,
        deadline: Duration,
        copy: impl FnMut(StagingRequest<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let capacity = Capacity { tokens: 1, routes: list_words(fetches), hidden: 0 };
        Self::new(kernels, capacity, vec![0; layers], wait, deadline, Work::Staging(Box::new(copy)))
    }

    fn new(
        kernels: &StepKernels,
        capacity: Capacity,
        hidden: Vec<usize>,
        wait: Wait,
        deadline: Duration,
        work: Work,
    ) -> Result<Self> {
        let mailbox = Arc::new(Mailbox::new(&kernels.device, capacity, hidden)?);
        let channel = kernels.device.zeroed(size_of::<Channel>())?;
        let server = Server::start(&mailbox, work, deadline)?;
        Ok(Self { kernels: kernels.clone(), wait, deadline, channel, mailbox, server })
    }

    /// Gives the serving thread other work for the time between requests.
    pub fn add_sideline(&self, sideline: Box<dyn Sideline>) {
        self.server.add_sideline(sideline);
    }

    /// From now on the enqueuing thread must [`Self::answer`] each step, and no thread of ours polls. No step is running.
    pub fn leave_to_caller(&mut self) {
        self.server.leave_to_caller();
    }

    pub fn is_left_to_caller(&self) -> bool {
        self.server.is_left_to_caller()
    }

    pub fn is_called(&self) -> bool {
        self.mailbox.unanswered().is_some()
    }

    /// Waits until the stream asks for rows, or has done its work without asking. The stream never waits for us
    /// until then, so `meanwhile` may call the driver. A failure of `compute` shows in [`Self::check`].
    ///
    /// # Safety
    ///
    /// The handshake is for rows and has been left to the caller, who alone calls this, between publish and combine.
    pub unsafe fn answer(
        &self,
        stream: &Stream,
        meanwhile: impl Fn(),
        compute: impl FnOnce(Request<'_>) -> Result<()>,
    ) -> Result<()> {
        while !self.is_called() && !stream.is_idle()? {
            meanwhile();
            std::hint::spin_loop();
        }
        if let Some(sequence) = self.mailbox.unanswered().filter(|_| self.check().is_ok()) {
            // SAFETY: nobody else serves, and without a failure every earlier ring has been answered.
            self.mailbox.answer(sequence, Duration::ZERO, || unsafe { self.mailbox.request() }.fulfil(compute));
        }
        Ok(())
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
        PublishArguments {
            x: step.x.address,
            cpu_ids,
            weights: step.weights.address,
            x_dtype: step.x.dtype as u32,
            weights_dtype: step.weights.dtype as u32,
            tokens: step.tokens as u32,
            top_k: step.top_k as u32,
            ..self.envelope(layer)
        }
    }

    /// What every request of a layer has.
    fn envelope(&self, layer: usize) -> PublishArguments {
        let Mailbox { memory, gate, header, x, ids, weights, hidden, .. } = &*self.mailbox;
        PublishArguments {
            channel: self.channel.ptr(),
            gate: gate.ptr(),
            doorbell: memory.ptr(),
            header: memory.at(*header),
            host_x: memory.at(*x),
            host_ids: memory.at(*ids),
            host_weights: memory.at(*weights),
            layer: layer as u32,
            hidden: hidden[layer] as u32,
            ..PublishArguments::default()
        }
    }

    /// Sends the CPU ensure's list of up to `fetches` records, and holds the stream until it has copied them.
    ///
    /// # Safety
    ///
    /// This handshake was made for staging so many, and the list has room for them and outlives the work.
    pub unsafe fn request_staging(&self, stream: &Stream, layer: usize, list: DevicePtr, fetches: usize) -> Result<()> {
        // Publish carries two arrays of words to the host. The first brings the list, and the second is not read.
        let top_k = list_words(fetches) as u32;
        let request = PublishArguments { cpu_ids: list, weights: list, tokens: 1, top_k, ..self.envelope(layer) };
        // SAFETY: publish reads so many words of the list. With no values to add, combine only takes the answer.
        unsafe {
            self.kernels.publish(stream, &request)?;
            let answer = CombineArguments { top_k: 1, ..self.await_answer(stream)? };
            self.kernels.launch_combine(stream, answer, &Parts::default())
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
        // SAFETY: the caller vouches for the step and the parts.
        unsafe { self.kernels.combine(stream, step, parts, self.await_answer(stream)?) }
    }

    /// Holds the stream or the host, as the way of waiting says, and returns what combine must know of the answer.
    fn await_answer(&self, stream: &Stream) -> Result<CombineArguments> {
        let Mailbox { memory, gate, answers, rows, .. } = &*self.mailbox;
        let mut spin_ns = 0;
        match self.wait {
            _ if self.is_left_to_caller() => {}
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
        Ok(CombineArguments {
            channel: self.channel.ptr(),
            answers: memory.at(*answers),
            cpu_rows: memory.at(*rows),
            spin_ns,
            ..CombineArguments::default()
        })
    }
}

/// A list of fetches is a pair of words for its count, and one for each record.
fn list_words(fetches: usize) -> usize {
    2 * (1 + fetches)
}
