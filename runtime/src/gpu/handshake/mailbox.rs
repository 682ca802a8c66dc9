//! The pinned memory through which the GPU and the CPU talk.
//!
//! ```text
//! GPU, publish:  inputs, gate = shut, then doorbell = n
//! CPU:           rows, answer = n, then gate = open        (after a failure, answer = n | REFUSED)
//! GPU, combine:  waits for the gate, or polls the answer; takes the rows if answer = n
//! ```
//!
//! A stream can only wait for a constant, hence the gate beside the sequence numbers.

use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ftgen_formats::{LayerSpec, limits};

use crate::cpu::pool::describe;
use crate::gpu::driver::{Buffer, Device};
use crate::gpu::step::abi::{
    ANSWER_STRIDE, Answer, GATE_OPEN, MOST_COMBINE_BLOCKS, REFUSED, RequestHeader, combine_blocks,
};
use crate::{HostStep, Result};

/// Two cache lines, which processors fetch as a pair.
const APART: usize = 128;

/// The most that one step may have.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub tokens: usize,
    pub routes: usize,
    pub hidden: usize,
}

impl Capacity {
    /// For so many tokens of any of these layers, and for one token with any number of routes.
    pub fn of<'a>(layers: impl Iterator<Item = &'a LayerSpec>, tokens: usize) -> Self {
        layers.fold(Self { tokens, routes: limits::TOP_K, hidden: 0 }, |most, layer| Self {
            tokens,
            routes: most.routes.max(tokens * layer.top_k),
            hidden: most.hidden.max(layer.hidden),
        })
    }
}

/// A step's routes for the CPU.
#[non_exhaustive]
pub struct Request<'a> {
    /// The layer that was given to publish.
    pub layer: usize,
    /// The inputs; the GPU's routes have the id -1.
    pub step: HostStep<'a>,
    /// `[routes, hidden]`, to be filled with the weighted row of each route that is not skipped.
    pub rows: &'a mut [f32],
}

impl Request<'_> {
    /// Returns how many values `x` had.
    pub(super) fn fulfil(self, compute: impl FnOnce(Self) -> Result<()>) -> Result<usize> {
        let values = self.step.x.len();
        compute(self).map(|()| values)
    }
}

/// The records that the GPU is about to fetch.
pub struct StagingRequest<'a> {
    pub layer: usize,
    /// (expert, slot), where experts count from the first owned one.
    pub fetches: &'a [[u32; 2]],
}

pub struct Mailbox {
    pub memory: Buffer,
    pub gate: Buffer,
    /// Offsets in `memory`, which begins with the doorbell.
    pub header: usize,
    pub answers: usize,
    pub ids: usize,
    pub weights: usize,
    pub x: usize,
    pub rows: usize,
    /// Each layer's hidden size.
    pub hidden: Vec<usize>,
    answered: AtomicU32,
    /// Also keeps an answer and a failure from crossing.
    failure: Mutex<Option<String>>,
}

impl Mailbox {
    pub fn new(device: &Device, capacity: Capacity, hidden: Vec<usize>) -> Result<Self> {
        let mut end = APART;
        let Capacity { tokens, routes, hidden: widest } = capacity;
        let copies = (MOST_COMBINE_BLOCKS * ANSWER_STRIDE / 4) as usize;
        let [header, answers, ids, weights, x, rows] = [4, copies, routes, routes, tokens * widest, routes * widest]
            .map(|words| {
                let start = end;
                end += (4 * words).next_multiple_of(APART);
                start
            });
        let (memory, gate) = (device.pinned(end)?, device.signal()?);
        gate.word(0).store(GATE_OPEN, Ordering::Release);
        Ok(Self {
            memory,
            gate,
            header,
            answers,
            ids,
            weights,
            x,
            rows,
            hidden,
            answered: AtomicU32::new(0),
            failure: Mutex::new(None),
        })
    }

    pub fn doorbell(&self) -> u32 {
        self.memory.word(0).load(Ordering::Acquire)
    }

    fn answer_word(&self, copy: usize, member: usize) -> &AtomicU32 {
        self.memory.word(self.answers + copy * ANSWER_STRIDE as usize + member)
    }

    /// The number of the request that waits for its rows.
    pub fn unanswered(&self) -> Option<u32> {
        let asked = self.doorbell();
        (asked != self.answered.load(Ordering::Relaxed)).then_some(asked)
    }

    fn header_member(&self, offset: usize) -> usize {
        self.memory.word(self.header + offset).load(Ordering::Relaxed) as usize
    }

    /// # Safety
    ///
    /// As for [`Self::request`], in a mailbox for staging.
    pub unsafe fn staging_request(&self) -> StagingRequest<'_> {
        let count = self.memory.word(self.ids).load(Ordering::Relaxed) as usize;
        // SAFETY: so many pairs follow the count's, and they stay unchanged as a request's inputs do.
        let fetches = unsafe { std::slice::from_raw_parts(self.memory.host().add(self.ids + 8).cast(), count) };
        StagingRequest { layer: self.header_member(offset_of!(RequestHeader, layer)), fetches }
    }

    /// # Safety
    ///
    /// Only one thread calls it, once for each ring of the doorbell.
    pub unsafe fn request(&self) -> Request<'_> {
        let header = |member| self.header_member(member);
        let (layer, tokens) = (header(offset_of!(RequestHeader, layer)), header(offset_of!(RequestHeader, tokens)));
        let (routes, hidden) = (tokens * header(offset_of!(RequestHeader, top_k)), self.hidden[layer]);
        let at = |offset| self.memory.host().wrapping_add(offset);
        // SAFETY: publish keeps within the capacity, and writes again only after an answer. The watchdog may refuse
        // the request while the worker still holds these; combine then drops the rows and sets `Channel::failed`,
        // after which publish writes nothing.
        unsafe {
            let x = std::slice::from_raw_parts(at(self.x).cast(), tokens * hidden);
            let ids = std::slice::from_raw_parts(at(self.ids).cast(), routes);
            let weights = std::slice::from_raw_parts(at(self.weights).cast(), routes);
            let rows = std::slice::from_raw_parts_mut(at(self.rows).cast(), routes * hidden);
            Request { layer, step: HostStep { x, ids, weights }, rows }
        }
    }

    /// Does a request's work, which returns how many values `x` had. Returns false if that has ended the handshake.
    pub fn answer(&self, sequence: u32, late: Duration, work: impl FnOnce() -> Result<usize>) -> bool {
        let start = Instant::now();
        let reason = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(values)) => {
                self.reply(sequence, values, start.elapsed(), late);
                return true;
            }
            Ok(Err(error)) => format!("the CPU's share of a step failed: {error}"),
            Err(panic) => format!("a CPU worker panicked: {}", describe(&*panic)),
        };
        self.fail(&reason);
        false
    }

    fn reply(&self, sequence: u32, values: usize, busy: Duration, late: Duration) {
        let nanoseconds = |time: Duration| u32::try_from(time.as_nanos()).unwrap_or(u32::MAX);
        let failure = self.failure();
        if failure.is_none() {
            self.answer_word(0, offset_of!(Answer, busy_ns)).store(nanoseconds(busy), Ordering::Relaxed);
            self.answer_word(0, offset_of!(Answer, late_ns)).store(nanoseconds(late), Ordering::Relaxed);
            self.answered.store(sequence, Ordering::Relaxed);
            self.release(sequence, combine_blocks(values));
        }
    }

    /// Ends the handshake for good, and refuses the request that waits, if any. The first reason is kept.
    pub fn fail(&self, reason: &str) {
        self.failure().get_or_insert_with(|| reason.to_owned());
        self.refuse_if_failed();
    }

    pub fn refuse_if_failed(&self) {
        if let (Some(_), Some(sequence)) = (&*self.failure(), self.unanswered()) {
            self.release(sequence | REFUSED, MOST_COMBINE_BLOCKS as usize);
        }
    }

    fn release(&self, sequence: u32, copies: usize) {
        let answer = |copy| self.answer_word(copy, offset_of!(Answer, sequence)).store(sequence, Ordering::Release);
        (0..copies).for_each(answer);
        self.gate.word(0).store(GATE_OPEN, Ordering::Release);
    }

    pub fn failure(&self) -> MutexGuard<'_, Option<String>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn gate_is_open(&self) -> bool {
        self.gate.word(0).load(Ordering::Acquire) == GATE_OPEN
    }
}
