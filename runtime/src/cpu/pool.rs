//! The threads that run a step, which may last under 100 µs.
//!
//! A job is a closure that every thread may run, and only the caller is sure to. Threads claim its small tasks, and wait
//! for tasks rather than for each other, so a slow or sleeping thread only does less of the work.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ftgen_core::interrupt;
use ftgen_core::os::process::forks;
use ftgen_core::os::threads::{bind, current_cpu, sleep_while, wake_all};

use super::openmp::OpenMp;
pub use super::placement::Placement;
use super::placement::{MOST_THREADS, Seating};
use crate::{Error, Result, Team, Threads};

/// A waiting thread keeps its core for this long, which is more than the last task of a decode step takes.
const KEEP_CORE: Duration = Duration::from_micros(50);
/// An idle worker sleeps after this long. It spans the attention between two expert layers: waking costs 50 µs.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// Kernels keep panels of expanded weights on the stack.
const STACK_BYTES: usize = 8 << 20;

type Job<'a> = dyn Fn(&Worker) + Sync + 'a;

/// Work for a thread that no job waits for, so that it may block.
pub trait Errand: Send + Sync {
    fn run(&self);
}

/// Two cache lines, because Intel processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(pub T);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    seating: Seating,
    /// Runs the jobs in place of workers.
    borrowed: Option<OpenMp>,
    /// When the workers were started.
    forks: u32,
}

/// A thread's view of the running job.
pub struct Worker<'a> {
    index: usize,
    shared: &'a Shared,
}

struct Shared {
    door: Padded<Door>,
    /// Whether each worker is in the job. A flag of its own spares it a contended counter.
    inside: Box<[Padded<AtomicBool>]>,
    sleepers: Padded<AtomicUsize>,
    /// Workers from this index on sit the jobs out, asleep.
    wanted: AtomicU32,
    failed: AtomicBool,
    panic: Mutex<Option<String>>,
    stopping: AtomicBool,
    tray: Padded<Tray>,
}

/// An errand for the last worker, which looks at the flag between jobs.
#[derive(Default)]
struct Tray {
    is_due: AtomicBool,
    errand: Mutex<Option<Weak<dyn Errand>>>,
}

struct Door {
    /// Odd while a job is open.
    epoch: AtomicU32,
    job: UnsafeCell<*const Job<'static>>,
}

// SAFETY: the job is `Sync`. Its pointer is written only while the door is closed and nobody is inside.
unsafe impl Sync for Door {}
// SAFETY: as above.
unsafe impl Send for Door {}

/// What a thread unwinds with when it leaves a job that has failed.
struct Abandoned;

impl Pool {
    pub fn new(placement: &Placement) -> Result<Self> {
        Self::start(placement.resolve()?, None)
    }

    /// A pool of the process's OpenMP threads, or else a new one that says why.
    pub fn borrow_openmp(placement: &Placement) -> Result<Self> {
        // In a forked child, GCC's runtime would wait for the parent's threads.
        let Some(openmp) = OpenMp::find().filter(|_| forks() == 0) else {
            let mut seating = placement.resolve()?;
            let why = if forks() == 0 { "no OpenMP runtime is loaded" } else { "OpenMP's do not survive a fork" };
            seating.notes.push(format!("the CPU kernels have their own threads: {why}"));
            return Self::start(seating, None);
        };
        if placement.cores.is_some() || placement.rank.is_some() {
            return Err(Error::Input("with openmp, the OpenMP runtime chooses the cores and the rank".into()));
        }
        let threads = placement.threads.or(Some(openmp.threads()));
        Self::start(Placement { threads, ..Placement::default() }.resolve()?, Some(openmp))
    }

    fn start(seating: Seating, borrowed: Option<OpenMp>) -> Result<Self> {
        let nothing: &Job = &|_| {};
        let shared = Arc::new(Shared {
            door: Padded(Door { epoch: AtomicU32::new(0), job: UnsafeCell::new(nothing) }),
            inside: (1..seating.threads()).map(|_| Padded::default()).collect(),
            sleepers: Padded::default(),
            wanted: AtomicU32::new(seating.threads() as u32),
            failed: AtomicBool::new(false),
            panic: Mutex::new(None),
            stopping: AtomicBool::new(false),
            tray: Padded::default(),
        });
        let mut pool = Self { shared, workers: Vec::new(), seating, borrowed, forks: forks() };
        for index in (1..pool.threads()).filter(|_| borrowed.is_none()) {
            let shared = pool.shared.clone();
            let builder = std::thread::Builder::new().name(format!("ftgen-cpu-{index}")).stack_size(STACK_BYTES);
            match builder.spawn(move || shared.serve(index)) {
                Ok(worker) => {
                    bind(&worker, &pool.seating.cpus[index]);
                    pool.workers.push(worker);
                }
                Err(cause) => {
                    pool.seating.notes.push(format!("only {index} of {} threads could start: {cause}", pool.threads()));
                    pool.seating.cpus.truncate(index);
                    break;
                }
            }
        }
        Ok(pool)
    }

    /// Counting the caller.
    pub fn threads(&self) -> usize {
        self.seating.threads()
    }

    /// Where the threads run. The first seat is left free for the caller, whose affinity is its own business.
    pub fn seating(&self) -> &Seating {
        &self.seating
    }

    /// If the caller is on a pinned worker's CPU, that worker takes the free seat rather than turns with it.
    fn make_room_for_caller(&mut self) {
        let here = [current_cpu()];
        let seats = &mut self.seating.cpus;
        if let Some(seat @ 1..) = seats.iter().position(|cpus| *cpus == here) {
            seats.swap(0, seat);
            bind(&self.workers[seat - 1], &seats[seat]);
        }
    }

    /// How many threads a job will have at most.
    pub fn count(&self, threads: Threads) -> Result<usize> {
        match threads.count {
            None => Ok(self.threads()),
            Some(count) if !(1..=MOST_THREADS).contains(&count) => {
                Err(Error::Input(format!("{count} threads; the limit is 1 to {MOST_THREADS}")))
            }
            Some(count) if threads.team.is_some() || self.borrowed.is_some() => Ok(count),
            Some(count) => Ok(count.min(self.threads())),
        }
    }

    /// Leaves an errand for the last worker, in the place of any that it has not begun. It runs before that worker's
    /// next job, and never in a pool without workers.
    pub fn delegate(&self, errand: Weak<dyn Errand>) {
        let Tray { is_due, errand: place } = &self.shared.tray.0;
        *place.lock().unwrap_or_else(PoisonError::into_inner) = Some(errand);
        is_due.store(true, Release);
    }

    /// Runs `job` on this thread and on each worker that wakes before it returns here. Allocates nothing.
    pub fn run(&mut self, job: impl Fn(&Worker) + Sync) -> Result<()> {
        self.run_on(Threads::default(), job)
    }

    /// The same on some of the threads, or on an engine's.
    pub fn run_on(&mut self, threads: Threads, job: impl Fn(&Worker) + Sync) -> Result<()> {
        if self.forks != forks() {
            *self = Self::start(self.seating.clone(), None)?;
        }
        let count = self.count(threads)?;
        match (threads.team, self.borrowed) {
            (Some(team), _) => self.shared.run_on_team(team, count, &job),
            (None, Some(openmp)) => self.shared.run_on_team(&openmp, count, &job),
            (None, None) => self.run_on_workers(count, &job),
        }
        if !self.shared.failed.load(Relaxed) {
            return Ok(());
        }
        self.shared.failed.store(false, Relaxed);
        match self.shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(message) => Err(Error::Worker(format!("a CPU worker panicked: {message}"))),
            None => Err(Error::Interrupted),
        }
    }

    fn run_on_workers(&mut self, threads: usize, job: &Job) {
        self.shared.want(threads);
        self.make_room_for_caller();
        let shared = &*self.shared;
        let door = &shared.door.0;
        // SAFETY: the door is closed and `&mut self` excludes other callers. The borrow is erased only until the wait
        // below, which nothing can unwind past.
        unsafe { *door.job.get() = std::mem::transmute::<*const Job<'_>, *const Job<'static>>(job) };
        door.epoch.fetch_add(1, SeqCst);
        if shared.sleepers.0.load(SeqCst) > 0 {
            wake_all(&door.epoch);
        }
        shared.work(0, job);
        // We close and then look; a worker raises its flag and then looks. One of the two sees the other.
        door.epoch.fetch_add(1, SeqCst);
        wait_until(|| shared.inside.iter().all(|inside| !inside.0.load(SeqCst)));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.forks != forks() {
            // The workers are the parent's.
            return std::mem::forget(std::mem::take(&mut self.workers));
        }
        self.shared.stopping.store(true, SeqCst);
        self.shared.door.0.epoch.fetch_add(2, SeqCst);
        wake_all(&self.shared.door.0.epoch);
        self.shared.want(MOST_THREADS + 1);
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn want(&self, threads: usize) {
        if self.wanted.load(Relaxed) != threads as u32 {
            self.wanted.store(threads as u32, SeqCst);
            wake_all(&self.wanted);
        }
    }

    /// A team may call the job any number of times, so the calls number themselves. A thread keeps its number if it can,
    /// so that it computes the rows that it has read ahead.
    fn run_on_team(&self, team: &dyn Team, threads: usize, job: &Job) {
        thread_local!(static LAST_INDEX: Cell<usize> = const { Cell::new(0) });
        let taken = [const { AtomicU64::new(0) }; MOST_THREADS / 64];
        let take = |&index: &usize| taken[index / 64].fetch_or(1 << (index % 64), Relaxed) & 1 << (index % 64) == 0;
        team.run(threads, &|| {
            let last = LAST_INDEX.get() % threads;
            if let Some(index) = (last..threads).chain(0..last).find(take) {
                LAST_INDEX.set(index);
                self.work(index, job);
            }
        });
        if taken.into_iter().all(|word| word.into_inner() == 0) {
            self.work(0, job);
        }
    }

    fn serve(&self, index: usize) {
        let (door, inside) = (&self.door.0, &self.inside[index - 1].0);
        let mut seen = 0;
        loop {
            let wanted = self.wanted.load(SeqCst);
            if index >= wanted as usize {
                sleep_while(&self.wanted, wanted);
                continue;
            }
            let is_new = |epoch: u32| epoch != seen && epoch % 2 == 1;
            let has_errand = || index == self.inside.len() && self.tray.0.is_due.load(Relaxed);
            let called = || is_new(door.epoch.load(Relaxed)) || self.stopping.load(Relaxed) || has_errand();
            if !spin_until(STAY_AWAKE, called) {
                self.sleepers.0.fetch_add(1, SeqCst);
                let epoch = door.epoch.load(SeqCst);
                if !is_new(epoch) && !self.stopping.load(SeqCst) {
                    sleep_while(&door.epoch, epoch);
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
            if self.stopping.load(Relaxed) {
                return;
            }
            if has_errand() {
                self.run_errand();
            }
            inside.store(true, SeqCst);
            let epoch = door.epoch.load(SeqCst);
            // The caller sets the count before it opens the door.
            if is_new(epoch) && index < self.wanted.load(SeqCst) as usize {
                // SAFETY: the door was open after our flag rose, so the caller keeps the job alive until it falls.
                self.work(index, unsafe { &**door.job.get() });
                seen = epoch;
            }
            inside.store(false, Release);
        }
    }

    fn run_errand(&self) {
        let Tray { is_due, errand: place } = &self.tray.0;
        is_due.store(false, SeqCst);
        let errand = place.lock().unwrap_or_else(PoisonError::into_inner).take();
        errand.and_then(|errand| errand.upgrade()).inspect(|errand| errand.run());
    }

    fn work(&self, index: usize, job: &Job) {
        let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(&Worker { index, shared: self }))) else { return };
        if !payload.is::<Abandoned>() {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| describe(&*payload));
            self.failed.store(true, Release);
        }
    }
}

pub fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("no message").to_owned()
}

impl Worker<'_> {
    /// Below the job's number of threads. Among the pool's own, 0 is the caller.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Between tasks: unwinds if the job has failed, or if this thread's caller wants it to stop.
    pub fn leave_if_stopped(&self) {
        if interrupt::check().is_err() {
            self.shared.failed.store(true, Release);
        }
        if self.shared.failed.load(Relaxed) {
            resume_unwind(Box::new(Abandoned));
        }
    }

    /// Waits for the result of tasks that others have claimed. Unwinds if one of them has panicked.
    pub fn wait_until(&self, ready: impl Fn() -> bool) {
        wait_until(|| {
            if self.shared.failed.load(Relaxed) {
                resume_unwind(Box::new(Abandoned));
            }
            ready()
        });
    }
}

/// Polls for at most `limit`, offering the core to other threads after [`KEEP_CORE`].
pub fn spin_until(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > limit => return false,
            waited if waited > KEEP_CORE => std::thread::yield_now(),
            _ => {}
        }
    }
}

/// Waits for threads that are inside a task. After a long wait they have lost their cores, so ours is set free.
fn wait_until(ready: impl Fn() -> bool) {
    if !spin_until(STAY_AWAKE, &ready) {
        while !ready() {
            std::thread::sleep(KEEP_CORE);
        }
    }
}
