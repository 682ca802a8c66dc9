//! The two threads on the CPU's end of the handshake: one serves requests, and one watches the clock.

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
            // SAFETY: this is the one call for this ring.
            Self::Rows(compute) => unsafe { mailbox.request() }.fulfil(compute),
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
    _watchdog: Thread,
    /// `None` once the caller answers.
    doorbell: Option<Thread>,
}

struct Thread {
    stop: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(mailbox: &Arc<Mailbox>, work: Work, deadline: Duration) -> Result<Self> {
        let (sidelines, added) = channel();
        let watchdog = Thread::spawn("ftgen-watchdog", mailbox, move |mailbox, stop| watch(mailbox, stop, deadline))?;
        let doorbell =
            Thread::spawn("ftgen-doorbell", mailbox, move |mailbox, stop| serve(mailbox, stop, work, &added))?;
        Ok(Self { sidelines, mailbox: mailbox.clone(), _watchdog: watchdog, doorbell: Some(doorbell) })
    }

    pub fn add_sideline(&self, sideline: Box<dyn Sideline>) {
        // A thread that has failed has nothing to do between requests either.
        let _ = self.sidelines.send(sideline);
    }

    /// Ends the serving thread, which has answered every request.
    pub fn leave_to_caller(&mut self) {
        self.doorbell = None;
    }

    pub fn is_left_to_caller(&self) -> bool {
        self.doorbell.is_none()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A worker that is stuck cannot be joined. It keeps the mailbox alive by itself.
        let stuck = self.mailbox.unanswered().is_some();
        self.mailbox.fail("the handshake was shut down");
        if let Some(doorbell) = self.doorbell.as_mut().filter(|_| stuck) {
            doorbell.handle = None;
        }
    }
}

impl Thread {
    fn spawn(
        name: &str,
        mailbox: &Arc<Mailbox>,
        body: impl FnOnce(&Mailbox, &AtomicBool) + Send + 'static,
    ) -> Result<Self> {
        let (mailbox, stop) = (mailbox.clone(), Arc::<AtomicBool>::default());
        let own = stop.clone();
        let handle = thread::Builder::new().name(name.into()).spawn(move || body(&mailbox, &own));
        Ok(Self {
            stop,
            handle: Some(handle.map_err(|error| Error::Unavailable(format!("starting {name}: {error}")))?),
        })
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(handle) = self.handle.take() {
            handle.thread().unpark();
            drop(handle.join());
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
        // SAFETY: this thread alone serves, and the doorbell has rung anew.
        if !mailbox.answer(served, late, || unsafe { work.serve(mailbox) }) {
            return;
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
