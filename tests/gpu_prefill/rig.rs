//! A layer on a card, ready to run.

use ftgen_codegen::{Family, Problem, Schedule};
use ftgen_formats::LayerSpec;
use ftgen_runtime::gpu::driver::{Buffer, Device, Stream};
use ftgen_runtime::gpu::prefill::PrefillKernels;
use ftgen_runtime::reference::Sample;
use ftgen_runtime::step::{self, ExpertWork};
use ftgen_runtime::store::Records;
use ftgen_runtime::{DeviceArray, DeviceStep, Dtype, Precision};
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::{assert_accurate, records};
use half::{bf16, f16};

pub struct Rig {
    pub device: Device,
    pub stream: Stream,
    pub kernels: PrefillKernels,
    pub records: Records,
    pub resident: Buffer,
    pub fault: Buffer,
    pub precision: Precision,
}

pub fn kernels(card: &Card, layer: &LayerSpec, precision: Precision, schedule: &str) -> PrefillKernels {
    let (problem, schedule) = (Problem { layer: layer.clone(), precision }, schedule.parse::<Schedule>().unwrap());
    let bundle = card.bundle_with(&card.keys(&[Family::GpuPrefill], &problem), &schedule);
    PrefillKernels::new(card.device(), &bundle, &problem).unwrap_or_else(|error| panic!("{error}"))
}

impl Rig {
    pub fn new(card: &Card, layer: &LayerSpec, precision: Precision, schedule: &str) -> Self {
        let (device, records) = (card.device().clone(), records(layer));
        Self {
            stream: device.stream().unwrap(),
            kernels: kernels(card, layer, precision, schedule),
            resident: device.upload(records.bytes()).unwrap(),
            fault: device.zeroed(4).unwrap(),
            device,
            records,
            precision,
        }
    }

    pub fn upload(&self, sample: &Sample) -> Arrays {
        Arrays::new(&self.device, sample, self.records.spec.hidden, Dtype::F32)
    }

    pub fn work(&self, arrays: &Arrays) -> ExpertWork {
        let (records, fault, experts) = (self.resident.ptr(), self.fault.ptr(), self.records.spec.experts);
        ExpertWork { step: arrays.step, records, present: 0..experts, id_limit: experts, fault, per_route: false }
    }

    /// Runs in a workspace, full of NaNs, that holds this many tokens.
    pub fn run_work(&self, work: &ExpertWork, chunk: usize) {
        let workspace = poisoned(&self.device, self.kernels.workspace_bytes(chunk, work.step.top_k));
        // SAFETY: the buffers outlive the wait.
        unsafe { self.kernels.enqueue(&self.stream, work, (&workspace).into()) }.unwrap();
        self.stream.synchronize().unwrap();
    }

    pub fn run(&self, sample: &Sample) -> Vec<f32> {
        let arrays = self.upload(sample);
        self.run_work(&self.work(&arrays), arrays.step.tokens);
        arrays.y()
    }

    #[track_caller]
    pub fn check(&self, y: &[f32], sample: &Sample, label: &str) {
        assert_accurate(y, &self.records, &sample.step(), self.precision, label);
    }
}

pub fn poisoned(device: &Device, bytes: usize) -> Buffer {
    device.upload(&vec![0xffu8; bytes]).unwrap()
}

/// A batch on the card. With 16-bit floats, its ids have 64 bits.
pub struct Arrays {
    pub step: DeviceStep,
    buffers: [Buffer; 4],
}

impl Arrays {
    pub fn new(device: &Device, sample: &Sample, hidden: usize, dtype: Dtype) -> Self {
        let floats = |values: &[f32]| match dtype {
            Dtype::F16 => device.upload(&values.iter().map(|&value| f16::from_f32(value)).collect::<Vec<_>>()),
            Dtype::Bf16 => device.upload(&values.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>()),
            _ => device.upload(values),
        };
        let (ids, id_type) = match dtype {
            Dtype::F32 => (device.upload(&sample.ids), Dtype::I32),
            _ => (device.upload(&sample.ids.iter().map(|&id| i64::from(id)).collect::<Vec<_>>()), Dtype::I64),
        };
        let y = poisoned(device, sample.x.len() * dtype.bytes());
        let buffers = [floats(&sample.x).unwrap(), ids.unwrap(), floats(&sample.weights).unwrap(), y];
        let [x, ids, weights, y] = buffers.each_ref().map(|buffer| DeviceArray { address: buffer.ptr(), dtype });
        let (tokens, ids) = (sample.x.len() / hidden, DeviceArray { dtype: id_type, ..ids });
        Self { step: DeviceStep { tokens, top_k: sample.ids.len() / tokens.max(1), x, ids, weights, y }, buffers }
    }

    pub fn y(&self) -> Vec<f32> {
        step::floats(&self.buffers[3].read::<u8>().unwrap(), self.step.y.dtype).into_owned()
    }
}

/// Routes under which expert `e` gets `counts[e]` rows, in a shuffled order. Routes that are left over are skipped.
pub fn with_counts(layer: &LayerSpec, counts: &[usize]) -> Sample {
    let mut sample = Sample::new(layer, counts.iter().sum::<usize>().div_ceil(layer.top_k), 5);
    let ids = counts.iter().zip(0..).flat_map(|(&count, id)| std::iter::repeat_n(id, count));
    sample.ids = ids.chain(std::iter::repeat(-1)).take(sample.ids.len()).collect();
    fastrand::Rng::with_seed(6).shuffle(&mut sample.ids);
    sample
}
