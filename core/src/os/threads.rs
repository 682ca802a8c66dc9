//! Where threads run, and how they sleep.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::thread::JoinHandle;

use super::topology::mask_of;

/// The logical CPU that this thread is on.
pub fn current_cpu() -> usize {
    // SAFETY: the call has no arguments. It reads memory that the kernel shares.
    unsafe { libc::sched_getcpu() as usize }
}

/// Keeps the calling thread to `cpus`.
pub fn bind_thread(cpus: &[usize]) {
    // SAFETY: this thread is running.
    unsafe { set_affinity(libc::pthread_self(), cpus) }
}

pub fn bind(thread: &JoinHandle<()>, cpus: &[usize]) {
    // SAFETY: joining or detaching it would have consumed the handle.
    unsafe { set_affinity(thread.as_pthread_t(), cpus) }
}

/// `thread` must still exist. A denial only costs speed.
unsafe fn set_affinity(thread: libc::pthread_t, cpus: &[usize]) {
    let mask = mask_of(cpus);
    // SAFETY: the caller's promise, and the size is the mask's.
    let status = unsafe { libc::pthread_setaffinity_np(thread, size_of_val(&mask), mask.as_ptr().cast()) };
    if status != 0 {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| tracing::warn!("cannot pin threads: {}", std::io::Error::from_raw_os_error(status)));
    }
}

/// Sleeps if the word still has this value. It may return early, so callers look at the word again.
pub fn sleep_while(word: &AtomicU32, value: u32) {
    futex(word, libc::FUTEX_WAIT, value);
}

/// Wakes every thread that sleeps on the word.
pub fn wake_all(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32);
}

fn futex(word: &AtomicU32, operation: i32, value: u32) {
    let no_timeout = std::ptr::null::<libc::timespec>();
    // SAFETY: the word outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, no_timeout) };
}
