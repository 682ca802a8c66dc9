use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use ftgen_runtime::Threads;
use ftgen_runtime::cpu::pool::{Placement, Pool, Worker};
use ftgen_runtime::cpu::topology::{System, mask_of};

fn pool(threads: usize) -> Pool {
    Pool::new(&Placement { threads: Some(threads), ..Placement::default() }).unwrap()
}

fn counters(count: usize) -> Vec<AtomicUsize> {
    (0..count).map(|_| AtomicUsize::new(0)).collect()
}

/// Runs `job` on every thread, which no real job may count on.
fn on_every_thread(pool: &mut Pool, job: impl Fn(usize) + Sync) {
    let (threads, arrived) = (pool.threads(), AtomicUsize::new(0));
    let everyone = pool.run(|worker| {
        job(worker.index());
        arrived.fetch_add(1, Relaxed);
        worker.wait_until(|| arrived.load(Relaxed) == threads);
    });
    everyone.unwrap();
}

/// Each worker's thread id.
fn thread_ids(pool: &mut Pool) -> Vec<usize> {
    let ids = counters(pool.threads());
    // SAFETY: the call has no arguments.
    on_every_thread(pool, |index| ids[index].store(unsafe { libc::gettid() } as usize, Relaxed));
    ids[1..].iter().map(|id| id.load(Relaxed)).collect()
}

fn status(id: usize) -> String {
    let status = std::fs::read_to_string(format!("/proc/self/task/{id}/status")).unwrap();
    status.lines().filter(|line| line.starts_with("State") || line.contains("ctxt")).collect()
}

/// Waits until the threads sleep, and have not run for a tenth of a second.
fn await_sleep(ids: &[usize]) {
    let statuses = || ids.iter().copied().map(status).collect::<Vec<_>>();
    let still = (0..100).any(|_| {
        let before = statuses();
        std::thread::sleep(Duration::from_millis(100));
        before.iter().all(|status| status.contains("sleeping")) && statuses() == before
    });
    assert!(still, "the workers kept running");
}

#[test]
fn no_thread_runs_a_job_twice_or_after_it_has_returned() {
    // The largest has far more threads than a test machine has cores.
    for threads in [1, 2, 7, 40] {
        let (mut pool, open) = (pool(threads), AtomicUsize::new(0));
        for job in 1..500 {
            let runs = counters(threads);
            open.store(job, Relaxed);
            let step = pool.run(|worker| {
                assert_eq!(runs[worker.index()].fetch_add(1, Relaxed), 0);
                (0..job).for_each(|_| assert_eq!(open.load(Relaxed), job));
            });
            open.store(0, Relaxed);
            step.unwrap();
            assert_eq!(runs[0].load(Relaxed), 1);
        }
    }
}

#[test]
fn a_step_does_not_wait_for_a_worker_that_has_lost_its_core() {
    static HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn hold(_: i32) {
        HELD.store(true, Relaxed);
        while HELD.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let mut pool = pool(3);
    let ids = thread_ids(&mut pool);
    await_sleep(&ids);
    // SAFETY: the handler only touches an atomic and sleeps, on a thread of this process.
    unsafe {
        libc::signal(libc::SIGUSR1, hold as *const () as usize);
        libc::syscall(libc::SYS_tgkill, libc::getpid(), ids[0], libc::SIGUSR1);
    }
    while !HELD.load(Relaxed) {
        std::thread::yield_now();
    }
    let joined = counters(3);
    let step = pool.run(|worker| {
        joined[worker.index()].fetch_add(1, Relaxed);
        worker.wait_until(|| joined[2].load(Relaxed) == 1);
    });
    HELD.store(false, Relaxed);
    step.unwrap();
    assert_eq!(joined.iter().map(|count| count.load(Relaxed)).collect::<Vec<_>>(), [1, 0, 1]);
}

#[test]
fn a_panic_is_an_error_and_the_pool_lives_on() {
    let mut pool = pool(3);
    for culprit in 0..3 {
        let step = pool.run(|worker| {
            assert!(worker.index() != culprit, "bad task {culprit}");
            worker.wait_until(|| false);
        });
        assert!(step.unwrap_err().to_string().contains(&format!("bad task {culprit}")));
        on_every_thread(&mut pool, |_| {});
    }
}

#[test]
fn a_teams_threads_keep_their_numbers_in_whatever_order_they_come() {
    let (mut pool, rayon) = (pool(1), rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap());
    let team = |_: usize, job: &(dyn Fn() + Sync)| drop(rayon.broadcast(|_| job()));
    let mut numbers = || {
        let numbers = counters(5);
        let note = |worker: &Worker| numbers[worker.index()].store(1 + rayon::current_thread_index().unwrap(), Relaxed);
        pool.run_on(Threads::of(&team, 5), note).unwrap();
        Vec::from_iter(numbers.into_iter().map(AtomicUsize::into_inner))
    };
    let first = numbers();
    assert!(!first.contains(&0));
    (0..200).for_each(|_| assert_eq!(numbers(), first));
}

#[test]
fn an_idle_pool_sleeps_and_wakes_again() {
    let mut pool = pool(4);
    await_sleep(&thread_ids(&mut pool));
    on_every_thread(&mut pool, |_| {});
}

#[test]
fn workers_are_pinned_apart_from_each_other_and_from_a_pinned_caller() {
    let allowed = System::this().allowed;
    let mut pool =
        Pool::new(&Placement { cores: Some(allowed.clone()), threads: Some(allowed.len()), rank: None }).unwrap();
    on_every_thread(&mut pool, |index| assert!(index > 0 || System::this().allowed == allowed));
    for &cpu in allowed.iter().rev().take(4) {
        let mask = mask_of(&[cpu]);
        // SAFETY: the size is the mask's.
        assert_eq!(unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) }, 0);
        let seats = Mutex::new(Vec::new());
        on_every_thread(&mut pool, |_| seats.lock().unwrap().extend(System::this().allowed));
        let mut seats = seats.into_inner().unwrap();
        seats.sort_unstable();
        assert_eq!(seats, allowed);
    }
}
