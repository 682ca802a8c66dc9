//! The results of `ftgen bench bw`, as JSON, tables and charts.

use std::fmt;

use ftgen_runtime::cpu::tier::Tier;
use ftgen_runtime::profile::Hardware;
use serde::Serialize;

use super::plot::Chart;
use super::table::{Table, figure, percent};

#[derive(Serialize)]
pub struct Report {
    pub hardware: Hardware,
    pub ceilings: Ceilings,
    pub cases: Vec<Case>,
}

#[derive(Default, Serialize)]
pub struct Ceilings {
    pub read_gbps: f64,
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
    pub step_us: f64,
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
        write!(f, "{} batch {}: {time} µs, {rate} GB/s, {share}, {}", self.format, self.batch, self.kernel())
    }
}

impl Report {
    pub fn new(hardware: Hardware) -> Self {
        Self { hardware, ceilings: Ceilings::default(), cases: Vec::new() }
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
        let mut ceilings = Table::new("Ceilings", &["path", "GB/s"]);
        ceilings.row(["memory read".into(), figure(self.ceilings.read_gbps)]);
        let mut tables = vec![ceilings];
        let title = |case: &Case| format!("{}, {} on {}", case.geometry(), case.kernel(), case.threads);
        for (title, cases) in self.grouped(title) {
            let headings =
                ["format", "batch", "routes", "distinct", "reuse", "no dedup", "dedup", "speed-up", "GB/s", "ceiling"];
            let mut table = Table::new(format!("{title} thread(s); steps in µs"), &headings);
            for case in cases {
                let figures = [case.unique, case.reuse].map(Some).into_iter();
                let figures =
                    figures.chain([case.step_us_no_dedup, Some(case.step_us), case.dedup_gain(), Some(case.gbps)]);
                let cells = [case.format.clone(), case.batch.to_string(), case.routes.to_string()].into_iter();
                table.row(cells.chain(figures.map(figure)).chain([percent(case.gbps / case.ceiling_gbps)]));
            }
            tables.push(table);
        }
        tables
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
