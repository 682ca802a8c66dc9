//! Starts reads through io_uring, so that the disk is at work before any other thread has woken.

use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use io_uring::squeue::{Entry, Flags};
use io_uring::{IoUring, opcode, types};

use super::readers::Read;

/// Stands in the place of a read's address.
const END: u64 = 0;

pub struct Ring {
    ring: IoUring,
    /// Each queue has one user at a time.
    submitting: Mutex<()>,
    completing: Mutex<()>,
}

impl Ring {
    /// `None` where io_uring is denied, as in most containers. At most so many reads and ends may be under way.
    pub fn new(entries: usize) -> Option<Self> {
        // A filter may allow making a ring, and deny using it.
        let ring = IoUring::new(entries as u32).ok().filter(|ring| ring.submit().is_ok())?;
        Some(Self { ring, submitting: Mutex::default(), completing: Mutex::default() })
    }

    /// # Safety
    ///
    /// Nothing else touches the read's bytes until [`Self::next`] has returned it.
    pub unsafe fn start(&self, read: Read) {
        let entry = match read.source.file.place_of(read.source.number, read.expert) {
            Some((file, offset)) => {
                let bytes = read.bytes.len().try_into().unwrap_or(u32::MAX);
                opcode::Read::new(types::Fd(file.as_raw_fd()), read.target(), bytes).offset(offset).build()
            }
            None => opcode::Nop::new().build(),
        };
        // SAFETY: the box keeps the file open and the memory alive until the read has ended.
        unsafe { self.submit(entry.user_data(Box::into_raw(Box::new(read)) as u64)) }
    }

    /// Makes one call of [`Self::next`] return `None`, once every read has ended.
    pub fn end(&self) {
        // SAFETY: it names no memory.
        unsafe { self.submit(opcode::Nop::new().build().flags(Flags::IO_DRAIN).user_data(END)) }
    }

    /// An entry that the kernel has no memory for stays in the queue, and goes with the next.
    unsafe fn submit(&self, entry: Entry) {
        let _turn = self.submitting.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the lock makes this the queue's only user, and the caller vouches for the entry.
        unsafe { self.ring.submission_shared().push(&entry) }.expect("the ring has room for all that is under way");
        let _ = self.ring.submit();
    }

    /// Waits for a read to end, and says whether all its bytes have come.
    pub fn next(&self) -> Option<(Read, bool)> {
        let _turn = self.completing.lock().unwrap_or_else(PoisonError::into_inner);
        let ended = loop {
            // SAFETY: the lock makes this the queue's only user.
            if let Some(ended) = unsafe { self.ring.completion_shared() }.next() {
                break ended;
            }
            // SAFETY: it submits nothing and passes no argument. A signal may end the wait early.
            let _ = unsafe { self.ring.submitter().enter::<()>(0, 1, io_uring::EnterFlags::GETEVENTS.bits(), None) };
        };
        // SAFETY: any other number is a box of `start`, and each entry ends once.
        let read = (ended.user_data() != END).then(|| unsafe { *Box::from_raw(ended.user_data() as *mut Read) })?;
        let is_whole = usize::try_from(ended.result()) == Ok(read.bytes.len());
        Some((read, is_whole))
    }
}
