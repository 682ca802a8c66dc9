use std::sync::atomic::{AtomicUsize, Ordering};

use ftgen::Threads;

use super::*;

fn forward_on(threads: Threads, experts: &mut Experts, sample: &Sample) -> Vec<f32> {
    let mut y = vec![f32::NAN; sample.x.len()];
    experts.forward_on(threads, 0, &sample.step(), &mut y).unwrap();
    y
}

#[test]
fn any_parallel_for_gives_the_same_bits() {
    let (mut experts, sample) = (load(), Sample::new(&layer(), 9, 1));
    let (expected, asked) = (forward(&mut experts, &sample), AtomicUsize::new(0));
    let side_by_side = |threads: usize, job: &(dyn Fn() + Sync)| {
        asked.store(threads, Ordering::Relaxed);
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(job))));
    };
    let in_turn = |threads: usize, job: &(dyn Fn() + Sync)| (0..threads + 2).for_each(|_| job());
    let never = |_: usize, _: &(dyn Fn() + Sync)| {};
    for count in [1, 7, 2, 33] {
        let teams = [Threads::of(&side_by_side, count), Threads::of(&in_turn, count), Threads::of(&never, count)];
        for threads in teams.into_iter().chain([Threads::count(count)]) {
            assert_same_bits(&forward_on(threads, &mut experts, &sample), &expected, &format!("{threads:?}"));
        }
        assert_eq!(asked.load(Ordering::Relaxed), count);
    }
    assert!(experts.forward_on(Threads::count(0), 0, &sample.step(), &mut expected.clone()).is_err());
}

#[cfg(target_arch = "x86_64")]
mod registers {
    use std::arch::asm;

    use ftgen_runtime::cpu::tier::Tier;

    use super::*;

    fn affinity() -> String {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().to_owned()
    }

    #[test]
    fn a_borrowed_threads_modes_and_affinity_stay_its_own() {
        // Flush to zero, treat subnormals as zero, and round towards zero.
        const ENGINES: u32 = 0x1f80 | 0x8040 | 0x6000;
        let (mut experts, sample) = (load(), Sample::new(&layer(), 9, 1));
        let expected = forward(&mut experts, &sample);
        let team = |_: usize, job: &(dyn Fn() + Sync)| {
            let (before, mut after) = (affinity(), 0u32);
            // SAFETY: the modes are valid, and no arithmetic of the test's own runs under them.
            unsafe {
                asm!("ldmxcsr [{}]", in(reg) &ENGINES);
                job();
                asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut after, in(reg) &0x1f80u32);
            }
            assert_eq!((after, affinity()), (ENGINES, before));
        };
        assert_same_bits(&forward_on(Threads::of(&team, 1), &mut experts, &sample), &expected, "under other modes");
    }

    #[test]
    #[ignore = "needs AMX"]
    fn a_borrowed_threads_tiles_stay_configured() {
        let (mut experts, sample) = (load(), Sample::new(&layer(), 200, 1));
        assert_eq!(experts.report().unwrap().isa.as_deref(), Some(Tier::Amx.name()));
        let mut engines = [0u8; 64];
        // Palette 1, and a tile 0 of 8 rows of 32 bytes.
        (engines[0], engines[16], engines[48]) = (1, 32, 8);
        let team = |_: usize, job: &(dyn Fn() + Sync)| {
            let mut after = [0u8; 64];
            // SAFETY: the processor has AMX, loading asked for it, and the configuration is valid.
            unsafe {
                asm!("ldtilecfg [{}]", in(reg) engines.as_ptr());
                job();
                asm!("sttilecfg [{}]", in(reg) after.as_mut_ptr());
                assert_eq!(after, engines);
                asm!("tilezero tmm0", "tilerelease");
            }
        };
        forward_on(Threads::of(&team, 1), &mut experts, &sample);
    }
}
