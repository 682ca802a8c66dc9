//! The tables, charts and JSON of `ftgen bench prefill`.

use anyhow::{Result, ensure};
use ftgen_codegen::{Key, Schedule};
use ftgen_runtime::profile::Hardware;
use serde::Serialize;
use serde_json::json;

use super::{Api, Arguments, Mode, THRESHOLDS, gemm, layer};
use crate::commands::bench::plot::Chart;
use crate::commands::bench::table::{Table, figure, percent};

#[derive(Serialize)]
pub struct Labelled<Case> {
    format: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    schedule: String,
    #[serde(flatten)]
    case: Case,
}

impl<Case> Labelled<Case> {
    /// Refuses the time of a wrong result.
    pub fn new(key: &Key, schedule: &Schedule, error: f64, case: Case) -> Result<Self> {
        let labelled =
            Self { format: key.problem.layer.down.format.name.clone(), schedule: schedule.to_string(), case };
        let (label, bound) = (labelled.label(), key.problem.precision.tolerance());
        ensure!(error <= bound, "the relative error of {label} is {error:.1e}; the bound is {bound:.1e}");
        tracing::info!("measured {label}");
        Ok(labelled)
    }

    fn label(&self) -> String {
        format!("{} {}", self.format, self.schedule).trim_end().to_owned()
    }
}

pub struct Report<'a> {
    pub arguments: &'a Arguments,
    pub hardware: Hardware,
    pub target: &'a str,
}

fn milliseconds(ms: f64) -> String {
    format!("{ms:.3}")
}

impl Report<'_> {
    pub fn products(&self, counts: &[usize], cases: &[Labelled<gemm::Case>]) -> Result<()> {
        let Arguments { n, k, api, mode, .. } = *self.arguments;
        let (experts, rows) = (counts.len(), counts.iter().sum::<usize>());
        let active = counts.iter().filter(|count| **count > 0).count();
        let what = if self.hardware.gpu.is_some() { "Grouped GEMM" } else { "Whole layer" };
        let timed = if api == Api::Raw { "raw" } else { "wrapper" };
        let mut summary = Table::new(
            format!("{what}, {timed}: {rows} rows over {active} of {experts} experts, N = {n}, K = {k}"),
            &["format", "baseline ms", "pad-and-clip ms", "ragged ms", "speed-up", "TFLOP/s", "best threshold"],
        );
        let thresholds = THRESHOLDS.map(|threshold| threshold.to_string());
        let headings: Vec<_> = ["format"].into_iter().chain(thresholds.iter().map(String::as_str)).collect();
        let mut sweep = Table::new("Pad-and-clip, ms by threshold", &headings);
        let mut chart =
            Chart { title: "Pad-and-clip and ragged".into(), x_label: "threshold", y_label: "ms", ..Chart::default() };
        for labelled @ Labelled { case, .. } in cases {
            let times = [case.baseline_ms, case.pad_and_clip_ms, case.ragged_ms].map(milliseconds);
            let rest = [format!("{:.2}x", case.speedup), figure(case.tflops), case.best_threshold.to_string()];
            summary.row([labelled.label()].into_iter().chain(times).chain(rest));
            sweep.row([labelled.label()].into_iter().chain(case.thresholds.iter().map(|at| milliseconds(at.ms))));
            chart.points.push((labelled.label(), "ragged".into(), case.ragged_ms));
            chart.points.extend(case.thresholds.iter().map(|at| (labelled.label(), at.threshold.to_string(), at.ms)));
        }
        let json = json!({
            "hardware": self.hardware, "target": self.target, "api": api, "n": n, "k": k,
            "experts": experts, "active": active, "rows": rows, "cases": cases,
        });
        let tables = if mode == Mode::Full { vec![sweep, summary] } else { vec![summary] };
        self.arguments.common.finish(&self.hardware, &json, &tables, &[chart])
    }

    pub fn layers(&self, cases: &[Labelled<layer::Case>]) -> Result<()> {
        let geometry @ [hidden, intermediate, experts, top_k] = self.arguments.geometry;
        let mut table = Table::new(
            format!("A whole layer at {geometry:?}"),
            &["format", "tokens", "ms", "TFLOP/s", "GB/s", "of the link", "workspace MiB", "error"],
        );
        let mut chart = Chart {
            title: "A whole layer".into(),
            x_label: "tokens",
            y_label: "TFLOP/s",
            bars: true,
            ..Chart::default()
        };
        for labelled @ Labelled { case, .. } in cases {
            let share = case.link_gbps.map_or("-".into(), |link| percent(case.gbps / link));
            let rates = [figure(case.tflops), figure(case.gbps), share];
            let rest = [
                figure(case.workspace_bytes.map(|bytes| bytes as f64 / f64::from(1 << 20))),
                format!("{:.1e}", case.rel_error),
            ];
            table.row(
                [labelled.label(), case.tokens.to_string(), milliseconds(case.ms)].into_iter().chain(rates).chain(rest),
            );
            chart.points.push((labelled.label(), case.tokens.to_string(), case.tflops));
        }
        let json = json!({
            "hardware": self.hardware, "target": self.target, "hidden": hidden, "intermediate": intermediate,
            "experts": experts, "top_k": top_k, "cases": cases,
        });
        self.arguments.common.finish(&self.hardware, &json, &[table], &[chart])
    }
}
