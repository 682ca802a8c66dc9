//! Decides how many threads a pool has and where each runs.

use super::topology::{Core, System};
use crate::{Error, Options, Result};

pub const MOST_THREADS: usize = 1024;

/// What the user asks for. The default is a thread per physical core, within the affinity mask and the cgroup quota.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    pub threads: Option<usize>,
    /// Logical CPUs, each of which takes a thread.
    pub cores: Option<Vec<usize>>,
    /// (index, count): this process takes that share of the cores and of the quota.
    pub rank: Option<(usize, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Seating {
    /// For each thread, the logical CPUs that it may run on.
    pub cpus: Vec<Vec<usize>>,
    /// The NUMA nodes of those CPUs, where the weights belong. Empty on a machine with one node.
    pub nodes: Vec<usize>,
    /// Why there are fewer threads than cores, or more.
    pub notes: Vec<String>,
}

impl Seating {
    pub fn threads(&self) -> usize {
        self.cpus.len()
    }

    /// Runs a piece of loading, whose parallel iterators then use these seats.
    pub fn load<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        ftgen_core::workers::run_on(self.threads(), &self.cpus.concat(), work)
    }
}

impl From<&Options> for Placement {
    fn from(options: &Options) -> Self {
        Self { threads: options.threads, cores: options.cores.clone(), rank: options.rank }
    }
}

impl Placement {
    pub fn resolve(&self) -> Result<Seating> {
        self.resolve_on(&System::this())
    }

    pub fn resolve_on(&self, system: &System) -> Result<Seating> {
        let mut notes = Vec::new();
        let cores = self.share(self.candidates(system)?)?;
        let quota = system.cpu_quota().map(|quota| quota / self.rank.map_or(1, |(_, count)| count) as f64);
        // Rounded down: a pool that overdraws its quota is stopped for the rest of each 100 ms period.
        let affordable = quota.map_or(usize::MAX, |quota| (quota as usize).max(1));
        let threads = self.threads.unwrap_or(cores.len().min(affordable).min(MOST_THREADS));
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(Error::Input(format!("{threads} threads; the limit is 1 to {MOST_THREADS}")));
        }
        if let Some(quota) = quota.filter(|_| affordable < cores.len().max(threads)) {
            notes.push(format!("{threads} threads, under a cgroup quota of {quota:.2} CPUs"));
        }

        // Every core's first hardware thread comes before any core's second.
        let depth = cores.iter().map(|core| core.cpus.len()).max().unwrap_or(0);
        let level = |level| cores.iter().filter_map(move |core: &Core| Some((*core.cpus.get(level)?, core.node)));
        let mut seats: Vec<_> = (0..depth).flat_map(level).collect();
        if threads > seats.len() {
            notes.push(format!("{threads} threads share {} CPUs", seats.len()));
        }
        // A small pool may have a twin in another process, which would pin the very same cores. So its threads are
        // only kept to one hardware thread a core, and the scheduler finds the free ones.
        let chosen = self.cores.is_some() || self.rank.is_some();
        let pinned = threads <= seats.len() && (chosen || 2 * threads > cores.len());
        seats.truncate(if pinned { threads } else { threads.max(cores.len()) });
        let cpus = seats.iter().map(|(cpu, _)| *cpu);
        let cpus = if pinned { cpus.map(|cpu| vec![cpu]).collect() } else { vec![cpus.collect(); threads] };

        let mut nodes: Vec<_> = seats.iter().map(|(_, node)| *node).filter(|_| system.nodes().len() > 1).collect();
        nodes.sort_unstable();
        nodes.dedup();
        Ok(Seating { cpus, nodes, notes })
    }

    fn candidates(&self, system: &System) -> Result<Vec<Core>> {
        let cores = system.cores();
        let Some(listed) = &self.cores else { return Ok(cores) };
        if listed.is_empty() {
            return Err(Error::Input("the list of cores is empty".into()));
        }
        let seat = |(position, cpu): (usize, &usize)| match cores.iter().find(|core| core.cpus.contains(cpu)) {
            _ if listed[..position].contains(cpu) => Err(Error::Input(format!("core {cpu} is listed twice"))),
            Some(core) => Ok(Core { cpus: vec![*cpu], ..core.clone() }),
            None => Err(Error::Input(format!("core {cpu} is outside this process's affinity mask"))),
        };
        listed.iter().enumerate().map(seat).collect()
    }

    /// A run of neighbouring cores, so that a rank keeps to as few NUMA nodes as it can.
    fn share(&self, cores: Vec<Core>) -> Result<Vec<Core>> {
        let Some((index, count)) = self.rank else { return Ok(cores) };
        if index >= count || count > MOST_THREADS {
            return Err(Error::Input(format!("rank {index} of {count}: ranks count from 0, up to {MOST_THREADS}")));
        }
        let start = index * cores.len() / count;
        Ok(cores[start..((index + 1) * cores.len() / count).max(start + 1)].to_vec())
    }
}
