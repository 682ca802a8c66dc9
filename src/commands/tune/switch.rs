//! Finds the batch size above which the GPU's GEMM beats its decode kernels.

use std::time::Instant;

use anyhow::Result;
use ftgen_codegen::{Family, Key, Problem, Schedule};
use ftgen_runtime::Options;
use ftgen_runtime::gpu::driver::Device;
use ftgen_runtime::profile::{GpuSwitch, Hardware, Profile};
use serde::Serialize;

use super::gpu::GpuRig;
use super::sweep::{Rig, Variant};
use crate::commands::bench::measure::interleave;
use crate::commands::bench::plot::Chart;
use crate::commands::bench::resident::{ResidentLayer, model_experts};
use crate::commands::bench::table::{Table, figure};

const BATCHES: [usize; 9] = [8, 16, 32, 48, 64, 96, 128, 256, 512];

#[derive(Serialize)]
pub struct Switch {
    problem: String,
    max_decode_tokens: usize,
    /// (batch, [decode µs, GEMM µs])
    times: Vec<(usize, [f64; 2])>,
}

impl Switch {
    /// Times the two families as they are now tuned, and stores the switch. `None` if the time runs out.
    pub fn find(device: &Device, problem: &Problem, hardware: &Hardware, deadline: Instant) -> Result<Option<Self>> {
        if Instant::now() > deadline {
            return Ok(None);
        }
        let layer = ResidentLayer::new(device, &problem.layer, model_experts(&problem.layer)?)?;
        let key = |family| Key { family, problem: problem.clone(), target: device.info().target.name.clone() };
        let (keys, profile, mut sides) =
            ([Family::GpuDecode, Family::GpuPrefill].map(key), Profile::load(), Vec::new());
        for key in &keys {
            let (rig, schedule) =
                (GpuRig::new(device, key, &layer, &BATCHES)?, Schedule::stored(profile.schedule(key, hardware), key));
            let kernels =
                rig.compile(&[Variant { label: String::new(), schedule, options: Options::default() }]).remove(0)?;
            sides.push((rig, kernels));
        }
        let mut times = Vec::new();
        for (index, batch) in BATCHES.into_iter().enumerate() {
            let medians = interleave(sides.len(), 3, |side| {
                let (rig, kernels) = &mut sides[side];
                rig.time(kernels, index)
            })?;
            times.push((batch, [medians[0], medians[1]]));
        }
        let decode_wins = times.iter().take_while(|(_, [decode, gemm])| decode <= gemm);
        let max_decode_tokens = decode_wins.last().map_or(BATCHES[0] - 1, |(batch, _)| *batch);
        let switch = GpuSwitch { hardware: hardware.clone(), problem: problem.to_string(), max_decode_tokens };
        crate::commands::bench::busy::store(|profile| profile.set_gpu_switch(switch))?;
        Ok(Some(Self { problem: problem.to_string(), max_decode_tokens, times }))
    }

    pub fn table(&self) -> Table {
        let title = format!("{}: GEMM above {} tokens", self.problem, self.max_decode_tokens);
        let mut table = Table::new(title, &["batch", "decode µs", "GEMM µs"]);
        self.times
            .iter()
            .for_each(|(batch, times)| table.row([batch.to_string()].into_iter().chain(times.map(figure))));
        table
    }

    pub fn chart(&self) -> Chart {
        let point = |(batch, [decode, gemm]): &(usize, [f64; 2])| ("GEMM".into(), batch.to_string(), decode / gemm);
        Chart {
            title: format!("The switch to GEMM: {}", self.problem),
            x_label: "tokens per step",
            y_label: "speed",
            bars: false,
            points: self.times.iter().map(point).collect(),
            level: Some(("decode kernels".into(), 1.0)),
        }
    }
}
