//! The threads that check records against their checksums, and also read them where there is no [`Ring`]. Each read is
//! a whole record, which the kernel cuts into many requests, so a few fill a drive's queue.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use ftgen_core::os::process::forks;

use super::PackedLayer;
use super::ring::Ring;
use crate::memory::HostMemory;
use crate::{Error, Result};

/// Also the most reads under way. Each holds a slot, so a prompt displaces at least as many experts.
const THREADS: usize = 16;

pub struct Read {
    pub source: PackedLayer,
    /// The layer's index in the cache.
    pub layer: usize,
    pub expert: usize,
    /// A read that never ends keeps its target alive.
    pub memory: Arc<HostMemory>,
    pub bytes: Range<usize>,
}

type Outcome = ftgen_checkpoint::Result<()>;
/// A layer and one of its experts, how the read went, and when it ended.
type Answer = ((usize, usize), Outcome, Instant);

impl Read {
    pub fn target(&self) -> *mut u8 {
        self.memory.start().wrapping_add(self.bytes.start)
    }

    /// Reads the record unless it has come whole and intact, which also finds the cause of a fault. Nothing else may
    /// touch the bytes meanwhile.
    unsafe fn finish(self, has_come: bool) -> Answer {
        // SAFETY: the range is within the memory, and the caller keeps others from it.
        let record = unsafe { std::slice::from_raw_parts_mut(self.target(), self.bytes.len()) };
        let PackedLayer { file, number } = &self.source;
        let is_done = has_come && file.is_intact(*number, self.expert, record);
        let outcome = if is_done { Ok(()) } else { file.pack_expert(*number, self.expert, record) };
        ((self.layer, self.expert), outcome, Instant::now())
    }
}

pub struct Readers {
    crew: Option<Crew>,
    /// Those that have been taken from the channel, or were read on the caller's thread.
    answers: VecDeque<Answer>,
    under_way: usize,
    /// The time in which some read was under way, counted up to an instant.
    busy: (Duration, Instant),
    /// A read has missed its deadline, and may yet write to its slot.
    is_stuck: bool,
}

struct Crew {
    ring: Option<Arc<Ring>>,
    /// Without a ring.
    reads: Sender<Read>,
    answers: Receiver<Answer>,
    threads: Vec<JoinHandle<()>>,
    forks: u32,
}

impl Crew {
    /// `None` if no thread can start.
    fn start() -> Option<Self> {
        let ((reads, queue), (reply, answers)) = (channel::<Read>(), channel());
        // It needs room for the reads, and for an end for each thread.
        let (ring, queue) = (Ring::new(2 * THREADS).map(Arc::new), Arc::new(Mutex::new(queue)));
        let spawn = |index| {
            let (ring, queue, reply) = (ring.clone(), queue.clone(), reply.clone());
            let next = move || match &ring {
                Some(ring) => ring.next(),
                None => Some((queue.lock().ok()?.recv().ok()?, false)),
            };
            // SAFETY: the promise of whoever called `Readers::read`.
            let answer = move |(read, has_come): (Read, bool)| _ = reply.send(unsafe { read.finish(has_come) });
            let serve = move || std::iter::from_fn(next).for_each(answer);
            Builder::new().name(format!("ftgen-disk-{index}")).spawn(serve).ok()
        };
        let threads: Vec<_> = (0..THREADS).map_while(spawn).collect();
        (!threads.is_empty()).then(|| Self { ring, reads, answers, threads, forks: forks() })
    }
}

impl Readers {
    pub fn start() -> Self {
        let answers = VecDeque::with_capacity(THREADS);
        Self { crew: Crew::start(), answers, under_way: 0, busy: (Duration::ZERO, Instant::now()), is_stuck: false }
    }

    /// Call it before a step's first read. Returns whether the reads under way are lost, as they are after a fork.
    pub fn check(&mut self) -> Result<bool> {
        if self.is_stuck {
            return Err(Error::Worker("the disk did not deliver an expert before the deadline".into()));
        }
        // The child of a fork has none of the threads.
        let Some(inherited) = self.crew.take_if(|crew| crew.forks != forks()) else { return Ok(false) };
        std::mem::forget(inherited);
        self.answers.clear();
        (self.crew, self.under_way) = (Crew::start(), 0);
        Ok(true)
    }

    /// The reads that have not been answered by [`Self::answer`].
    pub fn under_way(&self) -> usize {
        self.under_way
    }

    pub fn has_room(&self) -> bool {
        self.under_way < THREADS
    }

    pub fn has_ring(&self) -> bool {
        self.crew.as_ref().is_some_and(|crew| crew.ring.is_some())
    }

    pub fn busy_time(&self) -> Duration {
        self.busy.0
    }

    /// # Safety
    ///
    /// The bytes lie within the memory, and nothing else touches them until the read has been answered.
    pub unsafe fn read(&mut self, read: Read) {
        if self.under_way == 0 {
            self.busy.1 = Instant::now();
        }
        self.under_way += 1;
        match &self.crew {
            // SAFETY: the caller's promise.
            Some(Crew { ring: Some(ring), .. }) => unsafe { ring.start(read) },
            // If no thread is left, the read misses its deadline.
            Some(crew) => _ = crew.reads.send(read),
            // SAFETY: the caller's promise.
            None => self.answers.push_back(unsafe { read.finish(false) }),
        }
    }

    pub fn has_answer(&mut self) -> bool {
        self.answers.extend(self.crew.iter().flat_map(|crew| crew.answers.try_iter()));
        !self.answers.is_empty()
    }

    /// Waits for one of the reads under way.
    pub fn answer(&mut self, deadline: Duration) -> Result<((usize, usize), Outcome)> {
        let waited = || self.crew.as_ref()?.answers.recv_timeout(deadline).ok();
        let Some((expert, outcome, time)) = self.answers.pop_front().or_else(waited) else {
            self.is_stuck = true;
            return Err(Error::Worker(format!("the disk did not deliver an expert within {deadline:?}")));
        };
        self.under_way -= 1;
        self.busy = (self.busy.0 + time.saturating_duration_since(self.busy.1), self.busy.1.max(time));
        Ok((expert, outcome))
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        let Some(crew) = self.crew.take() else { return };
        if crew.forks != forks() {
            return std::mem::forget(crew);
        }
        drop(crew.reads);
        if let Some(ring) = &crew.ring {
            crew.threads.iter().for_each(|_| ring.end());
        }
        if !self.is_stuck {
            crew.threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}
