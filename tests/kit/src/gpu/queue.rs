//! Emulated streams: each is a thread that carries out its work in order.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

pub type Work = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// A point in a stream, and when the stream passed it.
#[derive(Clone, Default)]
pub struct Mark(Arc<(Mutex<Option<Instant>>, Condvar)>);

impl Mark {
    pub fn reached(&self) -> Option<Instant> {
        *self.0.0.lock().unwrap()
    }

    /// Gives up where a real card would hang the test.
    pub fn wait(&self) -> Result<(), String> {
        let (time, changed) = &*self.0;
        let waited = changed.wait_timeout_while(time.lock().unwrap(), Duration::from_secs(300), |time| time.is_none());
        if waited.unwrap().1.timed_out() { Err("the emulated stream hangs".into()) } else { Ok(()) }
    }
}

pub struct Queue {
    sender: Sender<(Work, Mark)>,
    /// The end of what has been enqueued.
    pub last: Mark,
}

impl Queue {
    /// As on a card, the first `failure` is final: no stream does any more work.
    pub fn new(failure: Arc<OnceLock<String>>) -> Self {
        let (sender, receiver) = channel::<(Work, Mark)>();
        std::thread::spawn(move || {
            for (work, mark) in receiver {
                if let Some(Err(reason)) = failure.get().is_none().then(|| work()) {
                    failure.get_or_init(|| reason);
                }
                *mark.0.0.lock().unwrap() = Some(Instant::now());
                mark.0.1.notify_all();
            }
        });
        Self { sender, last: Mark(Arc::new((Mutex::new(Some(Instant::now())), Condvar::new()))) }
    }

    pub fn push(&mut self, work: Work) -> Mark {
        self.last = Mark::default();
        self.sender.send((work, self.last.clone())).unwrap();
        self.last.clone()
    }
}
