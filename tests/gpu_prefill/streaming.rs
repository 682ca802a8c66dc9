//! Experts that cross the link, are cached, or are left to the CPU.

use ftgen_runtime::gpu::prefill::{CpuLayer, Streamed, StreamedLayer, Streamer};
use ftgen_runtime::reference::{self, Sample};
use ftgen_runtime::store::Records;
use ftgen_runtime::{Dtype, HostStep, Result};
use ftgen_testkit::gpu::{Card, on_cards};
use ftgen_testkit::layers::assert_same_bits;

use crate::edges::{small_layer, small_rig};
use crate::rig::{Arrays, Rig, poisoned, with_counts};

const COUNTS: [usize; 8] = [40, 0, 1, 55, 30, 2, 0, 25];

struct Setup<'a> {
    rig: &'a Rig,
    records: &'a Records,
    /// Waves hold two experts.
    streamer: Streamer,
    cached: &'a [usize],
    workspace_bytes: usize,
}

impl<'a> Setup<'a> {
    fn new(rig: &'a Rig) -> Self {
        let streamer = Streamer::new(&rig.device, 4 * rig.records.layout.bytes).unwrap();
        Self { rig, records: &rig.records, streamer, cached: &[], workspace_bytes: 1 << 20 }
    }

    fn run(&mut self, sample: &Sample, cpu: Option<CpuLayer>) -> Result<(Vec<f32>, Streamed)> {
        let (Rig { device, stream, kernels, resident, .. }, records) = (self.rig, self.records);
        let address =
            |expert| if self.cached.contains(&expert) { resident.at(expert * records.layout.bytes) } else { 0 };
        let layer = StreamedLayer {
            kernels,
            records,
            resident: &records.owned.clone().map(address).collect::<Vec<_>>(),
            disk: None,
        };
        let arrays = Arrays::new(device, sample, records.spec.hidden, Dtype::Bf16);
        let workspace = poisoned(device, self.workspace_bytes);
        // SAFETY: the buffers outlive the wait.
        let streamed = unsafe { self.streamer.run(stream, layer, &arrays.step, (&workspace).into(), cpu) };
        stream.synchronize()?;
        Ok((arrays.y(), streamed?))
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn only_routed_misses_cross_the_link(card: &Card) {
        let (rig, sample) = (small_rig(card), with_counts(&small_layer(), &COUNTS));
        let mut setup = Setup::new(&rig);
        let (cold, streamed) = setup.run(&sample, None).unwrap();
        rig.check(&cold, &sample, "nothing cached");
        assert_eq!(streamed, Streamed { resident: 0, fetched: 6, on_cpu: 0 });

        // A copy of a cached or unrouted expert would bring NaNs.
        let spoiled = Records::build(&small_layer(), 0..8, |expert, record| {
            if [0, 2, 4, 5].contains(&expert) { record.copy_from_slice(rig.records.record(expert)) } else { record.fill(0xff) }
            Ok(())
        }).unwrap();
        (setup.records, setup.cached) = (&spoiled, &[1, 3, 7]);
        let (warm, streamed) = setup.run(&sample, None).unwrap();
        assert_same_bits(&warm, &cold, "partly cached");
        assert_eq!(streamed, Streamed { resident: 2, fetched: 4, on_cpu: 0 });
        assert!(rig.resident.read::<u8>().unwrap() == rig.records.bytes(), "the cache is only read");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn the_cpu_takes_the_experts_with_few_rows(card: &Card) {
        let (rig, sample) = (small_rig(card), with_counts(&small_layer(), &COUNTS));
        let mut given: Vec<i32> = Vec::new();
        let mut cpu = |step: &HostStep, y: &mut [f32]| {
            given.extend(step.ids.iter().filter(|id| **id >= 0));
            y.iter_mut().zip(reference::forward(&rig.records, step)?).for_each(|(y, exact)| *y = exact as f32);
            Ok(())
        };
        let (y, streamed) = Setup::new(&rig).run(&sample, Some(&mut cpu)).unwrap();
        rig.check(&y, &sample, "hybrid");
        assert_eq!(streamed, Streamed { resident: 0, fetched: 4, on_cpu: 2 });
        given.sort_unstable();
        assert_eq!(given, [2, 5, 5]);
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_share_of_the_experts_streams_in_a_small_workspace(card: &Card) {
        let (rig, mut sample) = (small_rig(card), with_counts(&small_layer(), &COUNTS));
        let copy = |expert, record: &mut [u8]| {
            record.copy_from_slice(rig.records.record(expert));
            Ok(())
        };
        let records = &Records::build(&small_layer(), 2..6, copy).unwrap();
        let (y, _) = Setup { records, cached: &[4], workspace_bytes: 40 << 10, ..Setup::new(&rig) }.run(&sample, None).unwrap();
        sample.ids.iter_mut().filter(|id| !(2..6).contains(*id)).for_each(|id| *id = -1);
        rig.check(&y, &sample, "spans and chunks");
    }
}

on_cards! {
    [emulated = "sm_90"]
    fn a_bad_id_is_named_and_no_routes_give_zeros(card: &Card) {
        let (rig, mut sample) = (small_rig(card), Sample::new(&small_layer(), 4, 1));
        let mut setup = Setup::new(&rig);
        sample.ids[7] = 8;
        let error = setup.run(&sample, None).unwrap_err().to_string();
        assert!(error.contains("expert id 8 (token 2, route 1)"), "{error}");
        sample.ids.fill(-1);
        assert_eq!(setup.run(&sample, None).unwrap(), (vec![0.0; sample.x.len()], Streamed::default()));
    }
}
