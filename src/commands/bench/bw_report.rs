//! The results of `ftgen bench bw`, as JSON, tables and charts.

use std::fmt;

use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::profile::{Bandwidth, Hardware, Verdict};
use serde::Serialize;

use super::plot::Chart;
use super::table::{Table, figure, percent};

#[derive(Serialize)]
pub struct Report {
    pub hardware: Hardware,
    pub ceilings: Ceilings,
    pub cases: Vec<Case>,
    pub verdicts: Vec<Judged>,
    /// Why only the CPU was measured.
    pub no_gpu: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Ceilings {
    pub read_gbps: f64,
    pub to_gpu_gbps: Option<f64>,
    pub from_gpu_gbps: Option<f64>,
}

#[derive(Serialize)]
pub struct Judged {
    #[serde(flatten)]
    measured: Bandwidth,
    /// With a quarter of the experts cached.
    #[serde(flatten)]
    verdict: Verdict,
    mostly_cached: Verdict,
}

impl From<Bandwidth> for Judged {
    fn from(measured: Bandwidth) -> Self {
        let [verdict, mostly_cached] = [0.25, 0.9].map(|cached| measured.verdict(&measured.layer, Some(cached)));
        Self { measured, verdict, mostly_cached }
    }
}

/// Counts are means over the steps.
#[derive(Serialize)]
pub struct Case {
    pub format: String,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
    pub expert_bytes: usize,
    pub batch: usize,
    pub threads: usize,
    pub isa: Tier,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub variant: String,
    pub routes: usize,
    pub unique: f64,
    pub reuse: f64,
    pub expert_reads: f64,
    pub expert_reads_no_dedup: Option<f64>,
    /// The median.
    pub step_us: f64,
    /// Far above the median where threads lose their cores.
    pub mean_step_us: f64,
    pub step_us_no_dedup: Option<f64>,
    pub gbps: f64,
    /// The read ceiling just before and after.
    pub ceiling_gbps: f64,
}

impl Case {
    fn geometry(&self) -> String {
        format!("{} x {}, top {} of {}", self.hidden, self.intermediate, self.top_k, self.experts)
    }

    fn kernel(&self) -> String {
        format!("{} {}", self.isa, self.variant).trim_end().to_owned()
    }

    fn dedup_gain(&self) -> Option<f64> {
        Some(self.step_us_no_dedup? / self.step_us)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (time, rate, share) = (figure(self.step_us), figure(self.gbps), percent(self.gbps / self.ceiling_gbps));
        write!(
            f,
            "{} batch {}: {time} µs (mean {}), {rate} GB/s, {share}, {}",
            self.format,
            self.batch,
            figure(self.mean_step_us),
            self.kernel()
        )
    }
}

impl Report {
    pub fn new(hardware: Hardware, no_gpu: Option<String>) -> Self {
        Self { hardware, ceilings: Ceilings::default(), cases: Vec::new(), verdicts: Vec::new(), no_gpu }
    }

    /// The cases by `title`, in the order in which the titles first appear.
    fn grouped(&self, title: impl Fn(&Case) -> String) -> Vec<(String, Vec<&Case>)> {
        let mut groups: Vec<(String, Vec<_>)> = Vec::new();
        for case in &self.cases {
            match groups.iter_mut().find(|(name, _)| *name == title(case)) {
                Some((_, cases)) => cases.push(case),
                None => groups.push((title(case), vec![case])),
            }
        }
        groups
    }

    pub fn tables(&self) -> Vec<Table> {
        let title = if self.no_gpu.is_some() {
            "Ceilings (no GPU was found, so only the CPU side is measured)"
        } else {
            "Ceilings"
        };
        let mut ceilings = Table::new(title, &["path", "GB/s"]);
        let Ceilings { read_gbps, to_gpu_gbps, from_gpu_gbps } = self.ceilings;
        let paths =
            [("memory read", Some(read_gbps)), ("link to the GPU", to_gpu_gbps), ("link from the GPU", from_gpu_gbps)];
        paths
            .iter()
            .filter(|path| path.1.is_some())
            .for_each(|(path, rate)| ceilings.row([path.to_string(), figure(*rate)]));
        let mut tables = vec![ceilings];
        let title = |case: &Case| format!("{}; {}, threads={}", case.geometry(), case.kernel(), case.threads);
        for (title, cases) in self.grouped(title) {
            let headings =
                ["format", "batch", "routes", "distinct", "reuse", "no dedup", "dedup", "speed-up", "GB/s", "ceiling"];
            let mut table = Table::new(format!("{title}; steps in µs"), &headings);
            for case in cases {
                let figures = [case.unique, case.reuse].map(Some).into_iter();
                let figures =
                    figures.chain([case.step_us_no_dedup, Some(case.step_us), case.dedup_gain(), Some(case.gbps)]);
                let cells = [case.format.clone(), case.batch.to_string(), case.routes.to_string()].into_iter();
                table.row(cells.chain(figures.map(figure)).chain([percent(case.gbps / case.ceiling_gbps)]));
            }
            tables.push(table);
        }
        tables.extend((!self.verdicts.is_empty()).then(|| self.verdict_table()));
        tables
    }

    fn verdict_table(&self) -> Table {
        let title = "Misses at batch 1: GB/s alone/overlapped, and the verdict with 25%/90% of the experts cached";
        let mut table = Table::new(title, &["format", "MiB", "CPU", "fetch", "fixed µs", "fetched", "verdict"]);
        for Judged { measured, verdict, mostly_cached } in &self.verdicts {
            let Bandwidth { layer, cpu_gbps, link_gbps, overlap, .. } = measured;
            table.row([
                layer.format.clone(),
                figure(layer.expert_bytes.map(|bytes| bytes as f64 / f64::from(1 << 20))),
                format!("{}/{}", figure(*cpu_gbps), figure(overlap.map(|both| both.cpu_gbps))),
                format!("{}/{}", figure(*link_gbps), figure(overlap.map(|both| both.link_gbps))),
                figure(overlap.map(|both| both.fixed_us)),
                percent(verdict.fetch_fraction),
                format!("{}/{}", verdict.backend, mostly_cached.backend),
            ]);
        }
        table
    }

    pub fn charts(&self) -> Vec<Chart> {
        let mut charts = Vec::new();
        for (geometry, cases) in self.grouped(Case::geometry) {
            let speed =
                |case: &&Case| (format!("{}, batch {}", case.kernel(), case.batch), case.format.clone(), case.gbps);
            charts.push(Chart {
                title: format!("Speed against the ceiling: {geometry}"),
                y_label: "GB/s of distinct experts",
                bars: true,
                points: cases.iter().map(speed).collect(),
                level: Some(("read ceiling".into(), self.ceilings.read_gbps)),
                ..Chart::default()
            });
            let gain = |case: &&Case| {
                Some((format!("{}, {}", case.format, case.kernel()), case.batch.to_string(), case.dedup_gain()?))
            };
            if cases.iter().any(|case| case.batch > 1 && case.dedup_gain().is_some()) {
                charts.push(Chart {
                    title: format!("Dedup's gain: {geometry}"),
                    x_label: "tokens per step",
                    y_label: "speed-up",
                    points: cases.iter().filter_map(gain).collect(),
                    level: Some(("no gain".into(), 1.0)),
                    ..Chart::default()
                });
            }
        }
        charts
    }
}
