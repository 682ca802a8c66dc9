//! Where threads run, and how they sleep.

use std::ffi::c_int;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::thread::JoinHandle;

use super::process::{Library, loaded_library, mapped_files};
use super::topology::{affinity, mask_of};

/// The logical CPU that this thread is on.
pub fn current_cpu() -> usize {
    // SAFETY: the call has no arguments. It reads memory that the kernel shares.
    unsafe { libc::sched_getcpu() as usize }
}

/// The CPUs over which an OpenMP runtime spreads its threads, if it has been told to bind them. It then keeps the main
/// thread to one of them, so that thread's affinity is no longer the process's.
pub fn openmp_places() -> Vec<usize> {
    let binds = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
    if binds.iter().all(|name| std::env::var_os(name).is_none()) {
        return Vec::new();
    }
    let places = |library: Library| {
        // SAFETY: these are the signatures of OpenMP 4.5, and each list has room for its place's CPUs.
        unsafe {
            let count = library.get::<extern "C" fn() -> c_int>("omp_get_num_places").ok()?;
            let size = library.get::<extern "C" fn(c_int) -> c_int>("omp_get_place_num_procs").ok()?;
            let list = library.get::<unsafe extern "C" fn(c_int, *mut c_int)>("omp_get_place_proc_ids").ok()?;
            let cpus = |place| {
                let mut cpus = vec![0; size(place) as usize];
                list(place, cpus.as_mut_ptr());
                cpus
            };
            Some((0..count()).flat_map(cpus).map(|cpu| cpu as usize).collect::<Vec<_>>())
        }
    };
    let mut runtimes = mapped_files();
    runtimes.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains("omp")));
    runtimes.dedup();
    runtimes.iter().filter_map(|file| places(loaded_library(file)?)).flatten().collect()
}

/// Keeps the calling thread to `cpus`.
pub fn bind_thread(cpus: &[usize]) {
    // SAFETY: this thread is running.
    unsafe { set_affinity(libc::pthread_self(), cpus) }
}

/// Moves the calling thread off these CPUs, if it is on one and may run elsewhere. Its affinity stays as it was.
pub fn step_off(cpus: &[usize]) {
    if !cpus.contains(&current_cpu()) {
        return;
    }
    let allowed = affinity();
    let others: Vec<_> = allowed.iter().copied().filter(|cpu| !cpus.contains(cpu)).collect();
    if !others.is_empty() {
        bind_thread(&others);
        bind_thread(&allowed);
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_steps_off_a_cpu_and_keeps_its_affinity() {
        let allowed = affinity();
        // The scheduler may bring it back at any time, but hardly every time.
        let moved = (0..20).filter(|_| {
            let here = current_cpu();
            step_off(&[here]);
            current_cpu() != here
        });
        assert_eq!(moved.count() > 10, allowed.len() > 1);
        step_off(&allowed);
        assert_eq!(affinity(), allowed);
    }
}
