//! Placement on machines described by files of our own.

use ftgen_runtime::cpu::placement::{Placement, Seating};
use ftgen_runtime::cpu::topology::{System, parse_list};
use ftgen_runtime::memory::HostMemory;
use tempfile::TempDir;

/// Two nodes of 24 cores. CPUs `n` and `n + 48` are one core.
struct Server(TempDir);

impl Server {
    fn new() -> Self {
        let server = Self(TempDir::new().unwrap());
        for cpu in 0..96 {
            let file = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            server.write(&file, &format!("{},{}\n", cpu % 48, cpu % 48 + 48));
        }
        server.write("sys/devices/system/node/online", "0-1\n");
        server.write("sys/devices/system/node/node0/cpulist", "0-23,48-71\n");
        server.write("sys/devices/system/node/node1/cpulist", "24-47,72-95\n");
        server
    }

    fn cgroup_v2() -> Self {
        let server = Self::new();
        server.write("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
        server.write("proc/self/cgroup", "0::/pod/app\n");
        server
    }

    /// As in a container, which mounts only its own subtree.
    fn cgroup_v1() -> Self {
        let server = Self::new();
        let mount = |names| format!("31 25 0:27 /docker/1 /sys/fs/cgroup/{names} ro - cgroup cgroup rw,{names}\n");
        server.write("proc/self/mountinfo", &["cpuset", "cpu,cpuacct", "memory"].map(mount).concat());
        server.write("proc/self/cgroup", "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n");
        server
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    fn system(&self, allowed: &str) -> System {
        System::at(self.0.path(), parse_list(allowed).unwrap())
    }

    fn seat(&self, allowed: &str, placement: Placement) -> Seating {
        placement.resolve_on(&self.system(allowed)).unwrap()
    }
}

fn threads(count: usize) -> Placement {
    Placement { threads: Some(count), ..Placement::default() }
}

fn rank(index: usize, count: usize) -> Placement {
    Placement { rank: Some((index, count)), ..Placement::default() }
}

#[test]
fn the_default_is_a_pinned_thread_per_physical_core() {
    let seating = Server::new().seat("0-95", Placement::default());
    assert_eq!(seating, Seating { cpus: (0..48).map(|cpu| vec![cpu]).collect(), nodes: vec![0, 1], notes: vec![] });
    assert_eq!(Server::new().seat("30-33,78-80", Placement::default()).cpus.concat(), [30, 31, 32, 33]);
}

#[test]
fn a_quota_limits_the_threads_in_both_cgroup_versions() {
    let (v1, v2) = (Server::cgroup_v1(), Server::cgroup_v2());
    v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    v2.write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
    assert!([&v1, &v2].iter().all(|server| server.seat("0-95", Placement::default()).threads() == 48));

    v1.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "765000\n");
    v2.write("sys/fs/cgroup/pod/cpu.max", "765000 100000\n");
    for server in [&v1, &v2] {
        let seating = server.seat("20-43", Placement::default());
        assert_eq!(seating.threads(), 7);
        assert!(seating.cpus.concat().iter().all(|cpu| (20..44).contains(cpu)));
        assert!(seating.notes[0].contains("7.65"));
        assert_eq!(server.seat("0-95", rank(1, 2)).threads(), 3);
    }
    v2.write("sys/fs/cgroup/pod/app/cpu.max", "50000 100000\n");
    assert_eq!(v2.seat("0-95", Placement::default()).threads(), 1);
}

#[test]
fn ranks_get_disjoint_cores_and_their_own_node() {
    let server = Server::new();
    for count in [2, 5, 8] {
        let all: Vec<_> = (0..count).flat_map(|index| server.seat("0-95", rank(index, count)).cpus.concat()).collect();
        assert_eq!(all, (0..48).collect::<Vec<_>>());
    }
    assert_eq!([0, 1].map(|index| server.seat("0-95", rank(index, 2)).nodes), [[0], [1]]);
}

#[test]
fn small_pools_are_not_pinned_onto_each_other() {
    assert_eq!(Server::new().seat("0-95", threads(4)).cpus, vec![(0..48).collect::<Vec<_>>(); 4]);
}

#[test]
fn second_hardware_threads_and_efficiency_cores_come_last() {
    let server = Server::new();
    server.write("sys/devices/cpu_atom/cpus", "0\n");
    assert_eq!(server.seat("0-2,49", threads(4)).cpus.concat(), [1, 2, 0, 49]);
    assert!(server.seat("0-2", threads(9)).notes[0].contains("9 threads share 3"));
}

#[test]
fn a_core_list_is_followed_or_refused() {
    let server = Server::new();
    let system = server.system("8-40");
    let cores = |list: &[usize]| Placement { cores: Some(list.to_vec()), ..Placement::default() };
    let seating = cores(&[30, 25]).resolve_on(&system).unwrap();
    assert_eq!((seating.cpus.concat(), seating.nodes), (vec![30, 25], vec![1]));
    let bad = [
        (cores(&[7]), "affinity"),
        (cores(&[9, 9]), "twice"),
        (cores(&[]), "empty"),
        (threads(0), "limit"),
        (threads(usize::MAX), "limit"),
        (rank(2, 2), "rank 2 of 2"),
    ];
    for (placement, cause) in bad {
        assert!(placement.resolve_on(&system).unwrap_err().to_string().contains(cause), "{placement:?}");
    }
}

#[test]
fn available_memory_respects_the_cgroup_and_counts_page_cache_as_free() {
    let (v1, v2) = (Server::cgroup_v1(), Server::cgroup_v2());
    for server in [&v1, &v2] {
        server.write("proc/meminfo", "MemTotal: 4000 kB\nMemAvailable:    2000 kB\n");
        assert_eq!(server.system("0").available_memory(), Some(2000 << 10));
    }
    v1.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    v1.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n");
    v1.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\ntotal_active_file 50\n");
    v2.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
    v2.write("sys/fs/cgroup/pod/memory.max", "9000\n");
    v2.write("sys/fs/cgroup/pod/memory.current", "8000\n");
    v2.write("sys/fs/cgroup/pod/memory.stat", "anon 7000\ninactive_file 500\nactive_file 50\n");
    assert_eq!([v1, v2].map(|server| server.system("0").available_memory()), [Some(1550); 2]);
}

#[test]
fn weights_start_on_a_huge_page_and_survive_a_denied_policy() {
    // No machine has this node, so the kernel refuses the policy.
    let mut memory = HostMemory::on_nodes(5 << 20, &[1000]).unwrap();
    assert_eq!((memory.as_ptr().addr() % (2 << 20), memory.len()), (0, 5 << 20));
    assert!(memory.iter().step_by(4096).all(|byte| *byte == 0));
    memory.fill(1);
    assert!(HostMemory::new(0).unwrap().is_empty());
    assert!(HostMemory::new(usize::MAX).is_err());
}

#[test]
#[ignore = "needs Linux with NUMA policies allowed"]
fn weights_are_interleaved_over_the_nodes_of_the_threads() {
    let memory = HostMemory::on_nodes(4 << 20, &[0]).unwrap();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert!(maps.contains(&format!("{:x} interleave:0", memory.as_ptr().addr())), "{maps}");
}
