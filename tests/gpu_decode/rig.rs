//! A layer on a card, with its decode kernels.

use std::ops::Range;

use ftgen_codegen::{Family, Key, Problem, Schedule, build_bundle};
use ftgen_formats::LayerSpec;
use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::cpu::{CpuExecutor, Output};
use ftgen_runtime::gpu::decode::DecodeKernels;
use ftgen_runtime::gpu::driver::{Buffer, Device, Stream};
use ftgen_runtime::reference::Sample;
use ftgen_runtime::step::ExpertWork;
use ftgen_runtime::store::Records;
use ftgen_runtime::{DeviceArray, DeviceStep, Dtype, Options, Precision};
use ftgen_testkit::gpu::Card;
use ftgen_testkit::layers::{self, assert_accurate, assert_same_bits};
use half::{bf16, f16};

/// The most tokens in a chunk.
pub const CHUNK: usize = 16;

pub struct Rig {
    pub records: Records,
    pub precision: Precision,
    pub resident: Buffer,
    pub kernels: DecodeKernels,
    pub stream: Stream,
}

/// How a step is passed.
#[derive(Clone)]
pub struct Call {
    pub floats: Dtype,
    pub ids: Dtype,
    pub present: Option<Range<usize>>,
    pub per_route: bool,
}

impl Default for Call {
    fn default() -> Self {
        Self { floats: Dtype::F32, ids: Dtype::I32, present: None, per_route: false }
    }
}

/// A step in the card's memory. Its output starts as NaNs.
pub struct Staged {
    pub work: ExpertWork,
    pub inputs: [Buffer; 3],
    y: Buffer,
    fault: Buffer,
}

impl Rig {
    pub fn new(card: &Card, layer: &LayerSpec, precision: Precision) -> Self {
        Self::scheduled(card, layer, precision, &Schedule::default())
    }

    pub fn scheduled(card: &Card, layer: &LayerSpec, precision: Precision, schedule: &Schedule) -> Self {
        let (device, problem, records) =
            (card.device(), Problem { layer: layer.clone(), precision }, layers::records(layer));
        let bundle = card.bundle_with(&card.keys(&[Family::GpuDecode], &problem), schedule);
        let kernels = DecodeKernels::new(device, &bundle, &problem, CHUNK).unwrap();
        let resident = device.upload(records.bytes()).unwrap();
        Self { records, precision, resident, kernels, stream: device.stream().unwrap() }
    }

    pub fn stage(&self, sample: &Sample, call: &Call) -> Staged {
        let (device, spec) = (self.stream.device(), &self.records.spec);
        let tokens = sample.x.len() / spec.hidden;
        let ids = match call.ids {
            Dtype::I64 => device.upload(&sample.ids.iter().map(|&id| i64::from(id)).collect::<Vec<_>>()),
            _ => device.upload(&sample.ids),
        };
        let inputs =
            [upload(device, &sample.x, call.floats), ids.unwrap(), upload(device, &sample.weights, call.floats)];
        let (rows, output) = if call.per_route { (sample.ids.len(), Dtype::F32) } else { (tokens, call.floats) };
        let (y, fault) = (upload(device, &vec![f32::NAN; rows * spec.hidden], output), device.zeroed(4).unwrap());
        let array = |buffer: &Buffer, dtype| DeviceArray { address: buffer.ptr(), dtype };
        let step = DeviceStep {
            tokens,
            top_k: sample.ids.len().checked_div(tokens).unwrap_or(0),
            x: array(&inputs[0], call.floats),
            ids: array(&inputs[1], call.ids),
            weights: array(&inputs[2], call.floats),
            y: array(&y, output),
        };
        let present = call.present.clone().unwrap_or(0..spec.experts);
        let records = self.resident.at(present.start * self.records.layout.bytes);
        let (id_limit, per_route) = (spec.experts, call.per_route);
        Staged {
            work: ExpertWork { step, records, present, id_limit, fault: fault.ptr(), per_route },
            inputs,
            y,
            fault,
        }
    }

    pub fn enqueue(&self, staged: &Staged) -> ftgen_runtime::Result<()> {
        // SAFETY: `staged` holds the step's arrays, and each test waits before it drops them.
        unsafe { self.kernels.enqueue(&self.stream, &staged.work) }
    }

    /// Waits, and returns the output and the fault word.
    pub fn collect(&self, staged: &Staged) -> (Vec<f32>, u32) {
        self.stream.synchronize().unwrap();
        let y = match staged.work.step.y.dtype {
            Dtype::F16 => staged.y.read().unwrap().into_iter().map(f16::to_f32).collect(),
            Dtype::Bf16 => staged.y.read().unwrap().into_iter().map(bf16::to_f32).collect(),
            _ => staged.y.read().unwrap(),
        };
        (y, staged.fault.read().unwrap()[0])
    }

    pub fn call(&self, sample: &Sample, call: &Call) -> (Vec<f32>, u32) {
        let staged = self.stage(sample, call);
        self.enqueue(&staged).unwrap();
        self.collect(&staged)
    }

    pub fn run(&self, sample: &Sample) -> Vec<f32> {
        let (y, fault) = self.call(sample, &Call::default());
        assert_eq!(fault, 0);
        y
    }

    /// Checks a batch against the reference, and parts of it against the kernels for one token and for few.
    pub fn check(&self, sample: &Sample) -> Vec<f32> {
        let (spec, y) = (&self.records.spec, self.run(sample));
        assert_accurate(&y, &self.records, &sample.step(), self.precision, "a batch");
        let count = y.len() / spec.hidden;
        let middle = |more: usize| (count / 2).saturating_sub(1)..count.min(count / 2 + more);
        for part in [0..1, count - 1..count, middle(2), middle(3)] {
            let label = format!("{}: tokens {part:?} alone and in a batch", spec.format_name());
            let expected = &y[part.start * spec.hidden..part.end * spec.hidden];
            assert_same_bits(&self.run(&tokens(sample, spec, part)), expected, &label);
        }
        y
    }

    /// [`Self::check`], and the CPU's bits where the formats promise them.
    pub fn check_with_cpu(&self, sample: &Sample) {
        let (spec, y) = (&self.records.spec, self.check(sample));
        if spec.matrices().any(|(_, matrix)| matrix.format.is_float()) {
            return;
        }
        let problem = Problem { layer: spec.clone(), precision: self.precision };
        let key = Key { family: Family::Cpu, problem, target: Tier::best().to_string() };
        let mut options = Options::default();
        (options.precision, options.reproducible, options.threads) = (self.precision, true, Some(1));
        let mut cpu = CpuExecutor::new(&build_bundle(&[key], |_| Schedule::default()).unwrap(), &options).unwrap();
        let mut expected = vec![0.0; y.len()];
        cpu.run(&self.records, &sample.step(), Output::Tokens(&mut expected)).unwrap();
        assert_same_bits(&y, &expected, &format!("{} at {}: GPU and CPU", spec.format_name(), self.precision));
    }
}

fn upload(device: &Device, values: &[f32], dtype: Dtype) -> Buffer {
    let uploaded = match dtype {
        Dtype::F16 => device.upload(&values.iter().copied().map(f16::from_f32).collect::<Vec<_>>()),
        Dtype::Bf16 => device.upload(&values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>()),
        _ => device.upload(values),
    };
    uploaded.unwrap()
}

/// A part of a batch.
pub fn tokens(sample: &Sample, spec: &LayerSpec, part: Range<usize>) -> Sample {
    let top_k = sample.ids.len() / (sample.x.len() / spec.hidden);
    let routes = part.start * top_k..part.end * top_k;
    let x = sample.x[part.start * spec.hidden..part.end * spec.hidden].to_vec();
    Sample { x, ids: sample.ids[routes.clone()].to_vec(), weights: sample.weights[routes].to_vec() }
}

/// Eight tokens of two routes whose groups have every compiled width: 8 and 1 (one expert), 3, 2 and 1.
/// The three in the middle have groups of 3 and 1, and the four have groups of 4, 2 and 1.
pub fn every_width(spec: &LayerSpec) -> Sample {
    let ids = vec![5, 1, 5, 5, 1, 5, 5, -1, 5, 2, 0, 5, 5, 2, 1, 5];
    let sample = Sample { ids, ..Sample::new(&LayerSpec { top_k: 2, ..spec.clone() }, 8, 7) };
    ftgen_testkit::layers::with_some_rests(sample, spec.hidden)
}
