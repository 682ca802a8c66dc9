//! Routes, batches, threads and memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::{Deref, Range};

use ftgen_codegen::knobs;
use ftgen_formats::RecordLayout;
use memmap2::{MmapMut, MmapOptions};

use super::tiers::uneven;
use super::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises hold for it too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Memory that costs only where it is touched.
fn sparse(bytes: usize) -> MmapMut {
    MmapOptions::new().len(bytes).no_reserve_swap().map_anon().unwrap()
}

fn standard() -> (Records, CpuExecutor) {
    let layer = uniform("q4_k");
    (records(&layer), executor(&best(&layer), |options| options.threads = Some(2)))
}

#[test]
fn bits_depend_neither_on_the_threads_nor_on_the_run() {
    for layer in [uniform("q4_k"), uniform("bf16")] {
        let (records, kernels, sample) = (records(&layer), best(&layer), uneven(&layer));
        let first = forward(&mut executor(&kernels, |_| {}), &records, &sample.step());
        for threads in [1, 2, 7] {
            let mut executor = executor(&kernels, |options| options.threads = Some(threads));
            for _ in 0..100 {
                assert_same_bits(&forward(&mut executor, &records, &sample.step()), &first, &format!("{threads}"));
            }
        }
    }
}

#[test]
fn a_reproducible_token_does_not_depend_on_its_batch() {
    for layer in [uniform("q4_k"), uniform("bf16"), uniform("fp8_block")] {
        let (records, sample) = (records(&layer), Sample::new(&layer, 300, 1));
        let mut executor = executor(&best(&layer), |options| options.reproducible = true);
        let together = forward(&mut executor, &records, &sample.step());
        let routes = sample.ids.chunks(layer.top_k).zip(sample.weights.chunks(layer.top_k));
        let alone = |(x, (ids, weights))| forward(&mut executor, &records, &HostStep { x, ids, weights });
        let alone: Vec<_> = sample.x.chunks(layer.hidden).zip(routes).flat_map(alone).collect();
        assert_same_bits(&alone, &together, &layer.format_name());
    }
}

#[test]
fn no_knob_changes_a_reproducible_bit() {
    let layer = mixed(["iq2_xs", "f16", "q5_1"]);
    let (key, records, sample) = (key(&layer, Precision::Fast, Tier::best()), records(&layer), uneven(&layer));
    let run = |schedule: Schedule| {
        let kernels = Bundle { units: vec![build_unit(&key, &schedule).unwrap()] };
        let mut executor = executor(&kernels, |options| (options.reproducible, options.threads) = (true, Some(3)));
        forward(&mut executor, &records, &sample.step())
    };
    let usual = run(Schedule::default());
    (0..4).into_par_iter().for_each(|choice| {
        let set = |schedule: Schedule, knob: &ftgen_codegen::Knob| {
            schedule.with(knob.name, knob.candidates[choice % knob.candidates.len()])
        };
        let schedule = knobs(&key).iter().fold(Schedule::default(), set);
        assert_same_bits(&run(schedule.clone()), &usual, &schedule.to_string());
    });
    let error = build_unit(&key, &Schedule::default().with("streams", 0)).unwrap_err();
    assert!(error.to_string().contains("the knob streams is 0"), "{error}");
}

#[test]
fn an_expert_is_read_once_for_all_its_tokens() {
    let (records, mut executor) = standard();
    let mut sample = Sample::new(&records.spec, 4, 1);
    sample.ids = vec![3, 0, 1, 3, 3, -1, 0, 3];
    let shared = forward(&mut executor, &records, &sample.step());
    assert_eq!(executor.expert_reads(), 3);
    let mut executor = super::executor(&best(&records.spec), |options| options.dedup = false);
    assert_same_bits(&forward(&mut executor, &records, &sample.step()), &shared, "without dedup");
    assert_eq!(executor.expert_reads(), 7);
}

#[test]
fn skipped_routes_read_nothing_and_ids_may_repeat() {
    let (layer, mut executor) = (uniform("q4_k"), standard().1);
    let layout = RecordLayout::new(&layer);
    // Expert 0, where a skipped route might land, is all NaN. The last is another instance's.
    let poisoned = Records::build(&layer, 0..5, |expert, record| {
        if expert == 0 {
            record.fill(0xff)
        } else {
            layout.synthesize(expert as u64, record)
        }
        Ok(())
    });
    let (records, x) = (poisoned.unwrap(), Sample::new(&layer, 3, 1).x);
    let ids = [[1, 1, 1, 2, -1, 1], [-1; 6], [5, 4, 3, 2, 1, -1]].concat();
    let weights: Vec<_> = ids.iter().map(|&id| if id < 0 { f32::NAN } else { 0.1 * id as f32 }).collect();
    let step = HostStep { x: &x, ids: &ids, weights: &weights };
    let y = forward(&mut executor, &records, &step);
    assert_accurate(&y, &records, &step, Precision::Fast, "skipped routes");
    assert_same_bits(&y[layer.hidden..][..layer.hidden], &vec![0.0; layer.hidden], "a token with no route");

    const UNTOUCHED: f32 = 123.0;
    let (mut rows, mut sums) = (vec![UNTOUCHED; ids.len() * layer.hidden], vec![0.0; y.len()]);
    executor.run(&records, &step, Output::Routes(&mut rows)).unwrap();
    for (route, row) in rows.chunks(layer.hidden).enumerate() {
        if records.owned.contains(&(ids[route] as usize)) {
            sums[route / 6 * layer.hidden..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        } else {
            assert!(row.iter().all(|value| *value == UNTOUCHED), "route {route} was written");
        }
    }
    assert_same_bits(&sums, &y, "the routes' rows, added in order");
}

#[test]
fn bad_steps_are_refused_by_their_cause() {
    let (records, mut executor) = standard();
    let (x, mut y) = (vec![1.0; 576], vec![7.0; 576]);
    let mut refusal = |records: &Records, ids: &[i32], y: &mut [f32]| {
        let step = HostStep { x: &x, ids, weights: &[1.0] };
        executor.run(records, &step, Output::Tokens(y)).unwrap_err().to_string()
    };
    assert!(refusal(&records, &[6], &mut y).contains("expert id 6"));
    assert!(refusal(&records, &[-2], &mut y).contains("expert id -2"));
    assert!(refusal(&records, &[0], &mut y[1..]).contains("the output has 575 values"));
    assert!(refusal(&super::records(&uniform("q4_0")), &[0], &mut y).contains("kernels for q4_0"));
    assert_eq!(y, vec![7.0; 576]);
}

#[test]
fn empty_work_gives_nothing_or_zeros() {
    let (records, mut executor) = standard();
    let x = vec![1.0; 2 * 576];
    for (x, ids) in [(&x[..0], &[][..]), (&x, &[]), (&x, &[-1, -1])] {
        let y = forward(&mut executor, &records, &HostStep { x, ids, weights: &[1.0; 2][..ids.len()] });
        assert_eq!(y, vec![0.0; x.len()]);
    }
    executor.run(&records, &HostStep { x: &x, ids: &[], weights: &[] }, Output::Routes(&mut [])).unwrap();
    assert_eq!(executor.expert_reads(), 0);
}

#[test]
fn a_long_batch_runs_in_chunks_and_allocates_nothing() {
    let layer = LayerSpec::uniform("q8_0", [64, 32, 16, 8]).unwrap();
    let (records, sample) = (records(&layer), Sample::new(&layer, 8192, 1));
    let (mut executor, mut y) = (executor(&best(&layer), |options| options.threads = Some(2)), sample.x.clone());
    let before = ALLOCATIONS.get();
    executor.run(&records, &sample.step(), Output::Tokens(&mut y)).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
    let tail =
        HostStep { x: &sample.x[8000 * 64..], ids: &sample.ids[8000 * 8..], weights: &sample.weights[8000 * 8..] };
    assert_accurate(&y[8000 * 64..], &records, &tail, Precision::Fast, "the last chunk");
    assert!(y.iter().zip(&sample.x).all(|(y, x)| y != x), "a token was left out");
}

#[test]
fn records_and_rows_may_lie_past_32_bits() {
    let layer = LayerSpec::uniform("bf16", [2048, 96, 4096, 2]).unwrap();
    let layout = RecordLayout::new(&layer);
    let mut bank = sparse(layer.experts * layout.bytes);
    assert!(bank.len() - layout.bytes > 1 << 32);
    layout.synthesize(1, &mut bank[4095 * layout.bytes..]);
    let records = Records::mapping(&layer, 0..layer.experts, bank);

    let (tokens, top_k, last) = (4097, 256, Sample::new(&layer, 1, 1).x);
    let (mut x, mut ids, weights) = (vec![0.0; tokens * 2048], vec![-1; tokens * top_k], vec![0.5; tokens * top_k]);
    x[(tokens - 1) * 2048..].copy_from_slice(&last);
    ids[tokens * top_k - 1] = 4095;
    let mut memory = sparse(4 * tokens * top_k * 2048);
    let rows: &mut [f32] = bytemuck::cast_slice_mut(&mut memory);
    assert!(rows.len() > 1 << 31);
    let step = HostStep { x: &x, ids: &ids, weights: &weights };
    executor(&best(&layer), |_| {}).run(&records, &step, Output::Routes(rows)).unwrap();
    let step = HostStep { x: &last, ids: &[4095], weights: &[0.5] };
    assert_accurate(&rows[rows.len() - 2048..], &records, &step, Precision::Fast, "the last row");
}

/// Bytes that end where a page begins that faults when touched.
struct Guarded {
    map: MmapMut,
    contents: Range<usize>,
}

impl Guarded {
    fn new(bytes: &[u8]) -> Self {
        const PAGE: usize = 64 << 10;
        let end = bytes.len().next_multiple_of(PAGE);
        let (mut map, contents) = (sparse(end + PAGE), end - bytes.len()..end);
        map[contents.clone()].copy_from_slice(bytes);
        // SAFETY: the page is the mapping's own, and nothing here reads it.
        assert_eq!(unsafe { libc::mprotect(map.as_mut_ptr().add(end).cast(), PAGE, libc::PROT_NONE) }, 0);
        Self { map, contents }
    }
}

impl Deref for Guarded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.contents.clone()]
    }
}

#[test]
fn awkward_widths_read_nothing_past_their_arrays() {
    let cases = [("int4_asym", 2880, 704), ("fp8_block", 704, 1856), ("iq3_s", 1856, 32), ("bf16", 32, 2880)];
    cases.into_par_iter().for_each(|(format, hidden, intermediate)| {
        let layer = LayerSpec::uniform(format, [hidden, intermediate, 1, 1]).unwrap();
        let (model, sample) = (records(&layer), Sample::new(&layer, 17, 1));
        let [bank, x] = [model.bytes(), bytemuck::cast_slice(&sample.x)].map(Guarded::new);
        let (records, step) =
            (Records::mapping(&layer, 0..1, bank), HostStep { x: bytemuck::cast_slice(&x), ..sample.step() });
        let y = forward(&mut executor(&best(&layer), |_| {}), &records, &step);
        assert_accurate(&y, &records, &step, Precision::Fast, "awkward widths");
    });
}

#[test]
fn a_bundle_of_all_tiers_runs_the_best_that_this_machine_has() {
    let layer = LayerSpec::uniform("q4_0", [32, 32, 2, 1]).unwrap();
    let units = Tier::ALL.par_iter().flat_map(|&tier| bundle(&key(&layer, Precision::Fast, tier)).units);
    let (mut all, records, sample) = (Bundle { units: units.collect() }, records(&layer), Sample::new(&layer, 2, 1));
    let expected = forward(&mut executor(&all, |_| {}), &records, &sample.step());
    for (skipped, tier) in Tier::available().into_iter().enumerate() {
        let mut executor = executor(&all, |_| {});
        assert_eq!(executor.tier(), tier);
        assert_eq!(executor.notes().iter().filter(|note| note.contains("no kernels")).count(), skipped);
        assert_same_bits(&forward(&mut executor, &records, &sample.step()), &expected, tier.name());
        all.units.retain(|unit| unit.key.target != tier.name());
    }
    let error = CpuExecutor::new(&all, &Options::default()).err().unwrap();
    assert!(error.to_string().contains("no CPU kernels run on this machine"), "{error}");
}
