//! The results of `ftgen tune`, as JSON, tables and charts.

use ftgen_codegen::Schedule;
use serde::Serialize;

use super::sweep::{Trial, speed_up};
use crate::commands::bench::plot::Chart;
use crate::commands::bench::table::{Table, figure};

#[derive(Default, Serialize)]
pub struct Outcome {
    /// A kernel's name, or what else was swept.
    pub kernel: String,
    /// Whether every candidate has been tried.
    pub complete: bool,
    pub schedule: Schedule,
    pub batches: Vec<usize>,
    /// By batch size. Empty if the budget ended before the first timing.
    pub default_us: Vec<f64>,
    pub tuned_us: Vec<f64>,
    pub trials: Vec<Trial>,
}

impl Outcome {
    pub fn table(&self) -> Table {
        let mut title = format!("{}: {} trials", self.kernel, self.trials.len());
        if !self.default_us.is_empty() {
            title += &format!(", {:.2}x", speed_up(&self.batches, &self.default_us, &self.tuned_us));
        }
        for trial in &self.trials {
            match &trial.skipped {
                Some(reason) => {
                    title += &format!("\n  {:.98}", format!("skipped {}: {}", trial.variant, reason.replace('\n', " ")))
                }
                None if trial.kept => title += &format!("\n  kept {:.93}", trial.variant),
                None => {}
            }
        }
        if !self.complete {
            title += "\n  the budget ended first; run the command again to go on";
        }
        let mut table = Table::new(title, &["batch", "default µs", "tuned µs", "speed-up"]);
        for ((batch, &default), &tuned) in self.batches.iter().zip(&self.default_us).zip(&self.tuned_us) {
            table.row([batch.to_string(), figure(default), figure(tuned), figure(default / tuned)]);
        }
        table
    }

    pub fn chart(&self) -> Option<Chart> {
        let fate = |trial: &Trial| if trial.kept { "kept" } else { "not kept" }.to_owned();
        let point = |trial: &Trial| Some((fate(trial), trial.variant.chars().take(24).collect(), trial.speed_up?));
        let is_last = |(index, trial): &(usize, &Trial)| {
            self.trials[index + 1..].iter().all(|later| later.variant != trial.variant)
        };
        let points: Vec<_> =
            self.trials.iter().enumerate().filter(is_last).filter_map(|(_, trial)| point(trial)).collect();
        let (title, level) = (self.kernel.clone(), Some(("the best before it".into(), 1.0)));
        (!points.is_empty()).then_some(Chart { title, y_label: "speed-up", bars: true, points, level, x_label: "" })
    }
}
