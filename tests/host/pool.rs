use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use ftgen_runtime::cpu::pool::{Phase, Placement, Pool};
use ftgen_runtime::cpu::topology::System;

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

#[test]
fn each_task_runs_once_and_before_the_next_phase() {
    // The largest has far more threads than a test machine has cores.
    for threads in [1, 2, 7, 40] {
        let mut pool = pool(threads);
        for tasks in 0..300 {
            let (first, second, runs) = (Phase::new(tasks), Phase::new(tasks), counters(tasks));
            let step = pool.run(|worker| {
                first.each(worker, |task| assert_eq!(runs[task].fetch_add(1, Relaxed), 0));
                first.wait(worker);
                let mut promised = None;
                second.each_ahead(worker, |task, next| {
                    assert!(promised.is_none_or(|promised| promised == task));
                    promised = next;
                    assert_eq!(runs[tasks - 1 - task].fetch_add(1, Relaxed), 1);
                });
            });
            step.unwrap();
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 2));
        }
    }
}

#[test]
fn a_stalled_worker_holds_only_the_task_that_it_claimed() {
    let (phase, done, stalled) = (Phase::new(100), counters(2), AtomicBool::new(false));
    let step = pool(2).run(|worker| {
        worker.wait_until(|| worker.index() == 1 || stalled.load(Relaxed));
        phase.each(worker, |_| {
            stalled.store(true, Relaxed);
            worker.wait_until(|| worker.index() == 0 || done[0].load(Relaxed) == 99);
            done[worker.index()].fetch_add(1, Relaxed);
        });
    });
    step.unwrap();
    assert_eq!([done[0].load(Relaxed), done[1].load(Relaxed)], [99, 1]);
}

#[test]
fn a_phase_does_not_wait_for_a_thread_that_has_no_task() {
    let (phase, passed) = (Phase::new(10), AtomicBool::new(false));
    let step = pool(3).run(|worker| {
        worker.wait_until(|| worker.index() == 0 || passed.load(Relaxed));
        phase.each(worker, |_| assert_eq!(worker.index(), 0));
        phase.wait(worker);
        passed.store(true, Relaxed);
    });
    step.unwrap();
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
fn an_idle_pool_sleeps_and_wakes_again() {
    let (mut pool, ids) = (pool(4), counters(4));
    // SAFETY: the call has no arguments.
    on_every_thread(&mut pool, |index| ids[index].store(unsafe { libc::gettid() } as usize, Relaxed));
    let state = |id: &AtomicUsize| {
        let status = std::fs::read_to_string(format!("/proc/self/task/{}/status", id.load(Relaxed))).unwrap();
        status.lines().filter(|line| line.starts_with("State") || line.contains("ctxt")).collect::<String>()
    };
    let still = (0..100).any(|_| {
        let before: Vec<_> = ids[1..].iter().map(state).collect();
        std::thread::sleep(Duration::from_millis(100));
        before.iter().all(|state| state.contains("sleeping")) && ids[1..].iter().map(state).eq(before)
    });
    assert!(still, "the workers kept running");
    on_every_thread(&mut pool, |_| {});
}

#[test]
fn workers_are_pinned_and_the_caller_is_left_alone() {
    let allowed = System::this().allowed;
    let mut pool = Pool::new(&Placement { cores: Some(allowed.clone()), ..Placement::default() }).unwrap();
    on_every_thread(&mut pool, |index| match index {
        0 => assert_eq!(System::this().allowed, allowed),
        _ => assert_eq!(System::this().allowed, [allowed[index]]),
    });
}
