//! What Linux says of this machine: cores, NUMA nodes, and the limits of this process's cgroups.

use std::path::{Path, PathBuf};

/// The `/proc` and `/sys` of a machine, and the logical CPUs that a process may use there.
pub struct System {
    root: PathBuf,
    pub allowed: Vec<usize>,
}

/// The allowed hardware threads of one physical core.
#[derive(Clone, Debug, PartialEq)]
pub struct Core {
    pub cpus: Vec<usize>,
    pub node: usize,
    pub efficiency: bool,
}

/// Linux's own limit on logical CPUs.
const MOST_CPUS: usize = 8192;

/// The CPUs on which this thread may run.
pub fn affinity() -> Vec<usize> {
    let mut mask = mask_of(&[]);
    // SAFETY: the size is the mask's. On failure it stays empty.
    unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    (0..MOST_CPUS).filter(|cpu| mask[cpu / 64] >> (cpu % 64) & 1 == 1).collect()
}

/// A set of CPUs or nodes, as system calls take it.
pub fn mask_of(members: &[usize]) -> [u64; MOST_CPUS / 64] {
    let mut mask = [0; _];
    members.iter().for_each(|member| mask[member / 64] |= 1 << (member % 64));
    mask
}

impl System {
    pub fn this() -> Self {
        let mut allowed = affinity();
        allowed.extend(super::threads::openmp_places());
        allowed.sort_unstable();
        allowed.dedup();
        if allowed.is_empty() {
            allowed.extend(0..std::thread::available_parallelism().map_or(1, usize::from));
        }
        Self::at("/", allowed)
    }

    pub fn at(root: impl Into<PathBuf>, allowed: Vec<usize>) -> Self {
        Self { root: root.into(), allowed }
    }

    fn read(&self, path: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.root.join(path)).unwrap_or_default()
    }

    fn list(&self, path: &str) -> Vec<usize> {
        parse_list(&self.read(path)).unwrap_or_default()
    }

    /// The NUMA nodes and their CPUs.
    pub fn nodes(&self) -> Vec<(usize, Vec<usize>)> {
        let nodes = self.list("sys/devices/system/node/online").into_iter();
        nodes.map(|node| (node, self.list(&format!("sys/devices/system/node/node{node}/cpulist")))).collect()
    }

    /// Performance cores first, then node by node, so that a run of them shares its memory.
    pub fn cores(&self) -> Vec<Core> {
        let (nodes, small) = (self.nodes(), self.list("sys/devices/cpu_atom/cpus"));
        let file = |cpu: usize, name: &str| format!("sys/devices/system/cpu/cpu{cpu}/{name}");
        let mut cores: Vec<Core> = Vec::new();
        for &cpu in &self.allowed {
            let siblings = self.list(&file(cpu, "topology/thread_siblings_list"));
            if let Some(core) = cores.iter_mut().find(|core| siblings.contains(&core.cpus[0])) {
                core.cpus.push(cpu);
                continue;
            }
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(&cpu)).map_or(0, |(node, _)| *node);
            // Arm rates its fastest core 1024.
            let weak = self.read(file(cpu, "cpu_capacity")).trim().parse().is_ok_and(|capacity: u32| capacity < 768);
            cores.push(Core { cpus: vec![cpu], node, efficiency: weak || small.contains(&cpu) });
        }
        cores.sort_by_key(|core| (core.efficiency, core.node));
        cores
    }

    /// The folders of this process's cgroup for `controller` and of its ancestors, in both versions of the hierarchy.
    fn cgroups(&self, controller: &str) -> Vec<PathBuf> {
        let (memberships, mounts) = (self.read("proc/self/cgroup"), self.read("proc/self/mountinfo"));
        let names_it = |list: &str| list.split(',').any(|name| name == controller);
        let mut folders = Vec::new();
        for mount in mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
            let [_, _, _, subtree, point, .., kind, _, options] = mount[..] else { continue };
            for membership in memberships.lines().map(|line| line.splitn(3, ':').collect::<Vec<_>>()) {
                let [_, controllers, path] = membership[..] else { continue };
                let v1 = kind == "cgroup" && names_it(options) && names_it(controllers);
                if v1 || (kind == "cgroup2" && controllers.is_empty()) {
                    // A container mounts only its own subtree.
                    let below = Path::new(path).strip_prefix(subtree).unwrap_or(Path::new(""));
                    folders.extend(below.ancestors().map(|part| Path::new(point.trim_start_matches('/')).join(part)));
                }
            }
        }
        folders
    }

    /// The CPUs' worth of time that the tightest cgroup allows.
    pub fn cpu_quota(&self) -> Option<f64> {
        let quota = |folder: PathBuf| {
            let text = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|name| self.read(folder.join(name)));
            let text = text.join(" ");
            let mut numbers = text.split_whitespace().map(|word| word.parse::<f64>().ok().filter(|value| *value > 0.0));
            Some(numbers.next()?? / numbers.next()??)
        };
        self.cgroups("cpu").into_iter().filter_map(quota).min_by(f64::total_cmp)
    }

    /// The bytes that can still be allocated, counting page cache as free, within the tightest cgroup.
    pub fn available_memory(&self) -> Option<u64> {
        let room = |folder: PathBuf| {
            let number = |names: [&str; 2]| {
                names.iter().find_map(|name| self.read(folder.join(name)).trim().parse::<u64>().ok())
            };
            let limit = number(["memory.max", "memory.limit_in_bytes"])?;
            let used = number(["memory.current", "memory.usage_in_bytes"]).unwrap_or(0);
            let stat = self.read(folder.join("memory.stat"));
            let pages = |name| entry(&stat, &format!("total_{name}")).or(entry(&stat, name)).unwrap_or(0);
            Some(limit.saturating_sub(used.saturating_sub(pages("active_file") + pages("inactive_file"))))
        };
        let machine = entry(&self.read("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
        self.cgroups("memory").into_iter().filter_map(room).chain(machine).min()
    }

    /// The clock ticks for which the allowed CPUs have run anything but this process and its ended children, or have
    /// been taken away by a hypervisor. Only differences mean something.
    pub fn ticks_of_others(&self) -> i64 {
        let sum = |line: &str, columns: &[usize]| -> i64 {
            let fields: Vec<_> = line.split_whitespace().collect();
            columns.iter().filter_map(|&column| fields.get(column)?.parse::<i64>().ok()).sum()
        };
        let (machine, own) = (self.read("proc/stat"), self.read("proc/self/stat"));
        let lines = machine.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' '));
        let allowed = lines.filter(|(cpu, _)| cpu.parse().is_ok_and(|cpu| self.allowed.contains(&cpu)));
        // User, nice, system and steal; then the user and system times after the command's name.
        let all: i64 = allowed.map(|(_, ticks)| sum(ticks, &[0, 1, 2, 7])).sum();
        all - sum(own.rsplit(')').next().unwrap_or_default(), &[11, 12, 13, 14])
    }

    /// The processor's name. Arm processors give only their maker's and part's numbers.
    pub fn processor(&self) -> String {
        let info = self.read("proc/cpuinfo");
        let field = |name: &str| {
            let mut fields = info.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        match (field("model name"), field("cpu family").zip(field("model"))) {
            // A virtual machine may give every generation one name.
            (Some(name), Some((family, model))) => format!("{name} ({family}/{model})"),
            (Some(name), None) => name.to_owned(),
            _ => format!("Arm {}/{}", field("CPU implementer").unwrap_or("?"), field("CPU part").unwrap_or("?")),
        }
    }
}

/// The number after `name` in a file of one entry a line.
fn entry(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

/// Parses Linux's notation for sets of CPUs or nodes, such as `0-3,8`.
pub fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut list = Vec::new();
    for part in text.split(',').map(str::trim) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last >= MOST_CPUS {
            return None;
        }
        list.extend(first..=last);
    }
    Some(list)
}
