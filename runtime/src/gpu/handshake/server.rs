//! The two threads on the CPU's end of the handshake: one serves requests, and one watches the clock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::mailbox::{Mailbox, Request, StagingRequest};
use crate::cpu::pool::spin_until;
use crate::{Error, Result};

/// A replayed graph tells the host nothing, so the doorbell must be polled. The thread spins for this long after a
/// request, which spans the gap between two tokens, and then naps for a share of the time that it has been idle.
const ALERT: Duration = Duration::from_millis(20);
const NAP_SHARE: u32 = 128;
const LONGEST_NAP: Duration = Duration::from_millis(4);

type ComputeRows = dyn FnMut(Request<'_>) -> Result<()> + Send;

/// What a handshake's requests ask for. It is done on the thread that saw the doorbell.
pub enum Work {
    Rows(Box<ComputeRows>),
    Staging(Box<dyn FnMut(StagingRequest<'_>) -> Result<()> + Send>),
}

impl Work {
    /// Returns how many values of `x` the request had. The caller alone serves, and the doorbell has rung anew.
    unsafe fn serve(&mut self, mailbox: &Mailbox) -> Result<usize> {
        match self {
            Self::Rows(compute) => {
                // SAFETY: this is the one call for this ring.
                let request = unsafe { mailbox.request() };
                let values = request.step.x.len();
                compute(request).map(|()| values)
            }
            Self::Staging(copy) => {
                // SAFETY: this is the one call for this ring, in a mailbox that was made for this work.
                copy(unsafe { mailbox.staging_request() }).map(|()| 0)
            }
        }
    }
}

/// Work that the GPU asks for and does not wait for.
pub trait Sideline: Send {
    fn is_due(&self) -> bool;

    /// It returns soon after `is_called` says that a request waits.
    fn run(&mut self, is_called: &(dyn Fn() -> bool + Sync));
}

pub struct Server {
    sidelines: Sender<Box<dyn Sideline>>,
    mailbox: Arc<Mailbox>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    pub fn start(mailbox: &Arc<Mailbox>, work: Work, deadline: Duration) -> Result<Self> {
        let (sidelines, added) = channel();
        let mut server = Self { sidelines, mailbox: mailbox.clone(), stop: Arc::default(), threads: Vec::new() };
        server.spawn("ftgen-watchdog", move |mailbox, stop| watch(mailbox, stop, deadline))?;
        server.spawn("ftgen-doorbell", move |mailbox, stop| serve(mailbox, stop, work, &added))?;
        Ok(server)
    }

    pub fn add_sideline(&self, sideline: Box<dyn Sideline>) {
        // A thread that has failed has nothing to do between requests either.
        let _ = self.sidelines.send(sideline);
    }

    fn spawn(&mut self, name: &str, body: impl FnOnce(&Mailbox, &AtomicBool) + Send + 'static) -> Result<()> {
        let (mailbox, stop) = (self.mailbox.clone(), self.stop.clone());
        let thread = thread::Builder::new().name(name.into()).spawn(move || body(&mailbox, &stop));
        self.threads.push(thread.map_err(|error| Error::Unavailable(format!("starting {name}: {error}")))?);
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A worker that is stuck cannot be joined. It keeps the mailbox alive by itself.
        let stuck = self.mailbox.unanswered().is_some();
        self.mailbox.fail("the handshake was shut down");
        self.stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            if !stuck {
                drop(thread.join());
            }
        }
    }
}

fn serve(mailbox: &Mailbox, stop: &AtomicBool, mut work: Work, added: &Receiver<Box<dyn Sideline>>) {
    let (mut served, mut sideline) = (0, None);
    loop {
        let (idle, mut late) = (Instant::now(), Duration::ZERO);
        let is_called = || mailbox.doorbell() != served || stop.load(Ordering::Relaxed);
        let is_due = |sideline: &Option<Box<dyn Sideline>>| sideline.as_ref().is_some_and(|own| own.is_due());
        spin_until(ALERT, || is_called() || is_due(&sideline));
        loop {
            sideline = sideline.or_else(|| added.try_recv().ok());
            if is_called() || is_due(&sideline) {
                break;
            }
            let nap = Instant::now();
            thread::park_timeout((idle.elapsed() / NAP_SHARE).min(LONGEST_NAP));
            late = nap.elapsed() / 2;
        }
        if stop.load(Ordering::Relaxed) {
            return;
        }
        if let Some(sideline) = sideline.as_mut().filter(|_| !is_called()) {
            sideline.run(&is_called);
            continue;
        }
        served = mailbox.doorbell();
        let start = Instant::now();
        // SAFETY: this thread alone serves, and the doorbell has rung anew.
        match catch_unwind(AssertUnwindSafe(|| unsafe { work.serve(mailbox) })) {
            Ok(Ok(values)) => mailbox.reply(served, values, start.elapsed(), late),
            Ok(Err(error)) => return mailbox.fail(&format!("the CPU's share of a step failed: {error}")),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                return mailbox.fail(&format!("a CPU worker panicked: {}", message.unwrap_or_default()));
            }
        }
    }
}

fn watch(mailbox: &Mailbox, stop: &AtomicBool, deadline: Duration) {
    let (mut waiting, mut since) = (None, Instant::now());
    while !stop.load(Ordering::Relaxed) {
        thread::park_timeout((deadline / 8).min(Duration::from_millis(250)));
        let unanswered = mailbox.unanswered();
        if unanswered != waiting {
            (waiting, since) = (unanswered, Instant::now());
        } else if waiting.is_some() && since.elapsed() >= deadline {
            mailbox.fail(&format!("the CPU did not finish its share of a step within {deadline:?}"));
        }
        // Steps that were queued before a failure may ring again.
        mailbox.refuse_if_failed();
    }
}
