//! The threads that a step runs on.

/// An engine's parallel-for. A closure `|threads, job| ...` is one.
///
/// Each thread is left as it was found: its affinity, its floating-point state and its AMX tile configuration.
pub trait Team: Sync {
    /// Calls `job` up to `threads` times, each on a thread with 2 MiB of free stack, and returns when the calls have.
    /// They need not run at the same time: one call alone does all the work, and more of them share it.
    fn run(&self, threads: usize, job: &(dyn Fn() + Sync));
}

impl<F: Fn(usize, &(dyn Fn() + Sync)) + Sync> Team for F {
    fn run(&self, threads: usize, job: &(dyn Fn() + Sync)) {
        self(threads, job);
    }
}

/// Who computes one step of the `cpu` backend, or the CPU's share of a prompt on `hybrid`. The default is all the threads
/// that the options gave the instance.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Threads<'a> {
    /// How many take part, the caller included. An instance's own threads never grow past those that it started with.
    pub count: Option<usize>,
    /// The engine's threads, in place of the instance's.
    pub team: Option<&'a dyn Team>,
}

impl<'a> Threads<'a> {
    /// So many of the instance's threads, or of its OpenMP team.
    pub const fn count(count: usize) -> Self {
        Self { count: Some(count), team: None }
    }

    /// So many of an engine's threads.
    pub const fn of(team: &'a dyn Team, count: usize) -> Self {
        Self { count: Some(count), team: Some(team) }
    }
}

impl std::fmt::Debug for Threads<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Threads").field("count", &self.count).field("team", &self.team.is_some()).finish()
    }
}
