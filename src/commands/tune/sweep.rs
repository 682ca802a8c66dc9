//! Chooses among variants of a kernel on a noisy machine. It knows no kernel family.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ftgen_codegen::Schedule;
use ftgen_runtime::Options;
use ftgen_runtime::reference::Accuracy;
use serde::Serialize;

use crate::commands::bench::measure::median;

/// A winner must gain this much when it is first timed and in each confirmation.
const LEAST_GAIN: f64 = 1.01;
const CONFIRMATIONS: usize = 2;
/// What a winner may seem to lose to the default at any one batch size: about the noise of a measurement.
const MOST_LOSS: f64 = 1.03;
/// About how many times a sweep times some kernel. Each gets that share of the time, in up to `MOST_ROUNDS` turns.
const TIMINGS: f64 = 120.0;
const MOST_ROUNDS: usize = 15;

#[derive(Clone)]
pub struct Variant {
    /// What sets it apart from its rivals, such as `streams=2`.
    pub label: String,
    pub schedule: Schedule,
    pub options: Options,
}

/// One family's way to run a problem on cold weights. A `batch` is an index into the sweep's batch sizes.
pub trait Rig {
    type Kernels;

    fn compile(&self, variants: &[Variant]) -> Vec<Result<Self::Kernels>>;
    /// The µs of a step.
    fn time(&mut self, kernels: &mut Self::Kernels, batch: usize) -> Result<f64>;
    /// The result of a step that is always the same.
    fn output(&mut self, kernels: &mut Self::Kernels, batch: usize) -> Result<Vec<f32>>;
    /// The reference's result for that step's first token.
    fn expected(&self, batch: usize) -> Result<Vec<f64>>;
    /// Results that `--reproducible` would give. Empty if it never runs this family.
    fn reproducible_bits(&mut self, kernels: &mut Self::Kernels) -> Result<Vec<u32>>;
}

#[derive(Serialize)]
pub struct Trial {
    pub variant: String,
    /// Over the best before it, in its first timing.
    pub speed_up: Option<f64>,
    pub kept: bool,
    pub skipped: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the budget is spent")]
pub struct OutOfTime;

pub struct Sweep<R: Rig> {
    rig: R,
    batches: Vec<usize>,
    /// By batch size.
    rounds: Vec<usize>,
    deadline: Instant,
    default: (Variant, R::Kernels),
    winner: Option<(Variant, R::Kernels)>,
    /// For each batch size, the reference's first token and the default's whole output.
    truths: Vec<[Vec<f64>; 2]>,
    bits: Vec<u32>,
    /// µs by batch size, from the last time that the two ran side by side.
    pub default_us: Vec<f64>,
    pub best_us: Vec<f64>,
    pub trials: Vec<Trial>,
}

/// The geometric mean of the gains, in which a single token, the commonest step by far, weighs as much as the rest.
pub fn speed_up(batches: &[usize], before: &[f64], after: &[f64]) -> f64 {
    let weight = |tokens: &usize| if *tokens == 1 { (batches.len() - 1).max(1) as f64 } else { 1.0 };
    let logs = batches.iter().zip(before).zip(after).map(|((tokens, old), new)| weight(tokens) * (old / new).ln());
    (logs.sum::<f64>() / batches.iter().map(weight).sum::<f64>()).exp()
}

impl<R: Rig> Sweep<R> {
    pub fn new(mut rig: R, batches: &[usize], default: Variant, deadline: Instant) -> Result<Self> {
        let mut kernels = rig.compile(std::slice::from_ref(&default)).remove(0)?;
        let (mut truths, mut default_us, mut rounds) = (Vec::new(), Vec::new(), Vec::new());
        let share = deadline.saturating_duration_since(Instant::now()).as_secs_f64() / TIMINGS / batches.len() as f64;
        for batch in 0..batches.len() {
            in_time(deadline)?;
            let (expected, output) = (rig.expected(batch)?, rig.output(&mut kernels, batch)?);
            check_close(&output, &expected, default.options.precision.tolerance())
                .context("the default kernel is wrong")?;
            truths.push([expected, output.into_iter().map(f64::from).collect()]);
            let turn = Instant::now();
            default_us.push(rig.time(&mut kernels, batch)?);
            rounds.push(((share / turn.elapsed().as_secs_f64()) as usize).clamp(1, MOST_ROUNDS));
        }
        let (bits, batches, best_us) = (rig.reproducible_bits(&mut kernels)?, batches.to_vec(), default_us.clone());
        let default = (default, kernels);
        Ok(Self {
            rig,
            batches,
            rounds,
            deadline,
            default,
            winner: None,
            truths,
            bits,
            default_us,
            best_us,
            trials: vec![],
        })
    }

    pub fn best(&self) -> &Variant {
        &self.winner.as_ref().unwrap_or(&self.default).0
    }

    pub fn into_rig(self) -> R {
        self.rig
    }

    /// Times the variants against the best so far, which the fastest replaces if it wins again and again. Returns the
    /// labels of the others that gained too, and so deserve another try.
    pub fn contest(&mut self, variants: Vec<Variant>) -> Result<Vec<String>> {
        in_time(self.deadline)?;
        let mut entrants = Vec::new();
        for (kernels, variant) in self.rig.compile(&variants).into_iter().zip(variants) {
            match kernels.and_then(|mut kernels| self.check(&variant, &mut kernels).map(|()| kernels)) {
                Ok(kernels) => entrants.push((variant, kernels)),
                Err(error) if error.is::<OutOfTime>() => return Err(error),
                Err(error) => {
                    let reason = format!("{error:#}");
                    tracing::warn!("{} is skipped: {reason}", variant.label);
                    self.trials.push(Trial {
                        variant: variant.label,
                        speed_up: None,
                        kept: false,
                        skipped: Some(reason),
                    });
                }
            }
        }
        if entrants.is_empty() {
            return Ok(Vec::new());
        }
        let times = self.race(&mut entrants, false)?;
        let gains: Vec<_> = times[1..].iter().map(|after| speed_up(&self.batches, &times[0], after)).collect();
        let fastest = (0..gains.len()).max_by(|a, b| gains[*a].total_cmp(&gains[*b])).expect("there are entrants");
        let kept = gains[fastest] > LEAST_GAIN && self.confirm(&mut entrants[fastest..=fastest])?;
        let promising = (0..gains.len()).filter(|index| *index != fastest && gains[*index] > LEAST_GAIN);
        let promising = promising.map(|index| entrants[index].0.label.clone()).collect();
        for (index, ((variant, _), gain)) in entrants.iter().zip(gains).enumerate() {
            let (variant, kept) = (variant.label.clone(), kept && index == fastest);
            tracing::debug!("{variant}: {gain:.3}x{}; µs {:.1?}", if kept { ", kept" } else { "" }, times[index + 1]);
            self.trials.push(Trial { variant, speed_up: Some(gain), kept, skipped: None });
        }
        if kept {
            self.winner = Some(entrants.swap_remove(fastest));
        }
        Ok(promising)
    }

    /// The fastest of many is partly the luckiest, so it is timed afresh, against the best and the default.
    fn confirm(&mut self, entrant: &mut [(Variant, R::Kernels)]) -> Result<bool> {
        let (mut default_us, mut entrant_us) = (vec![0.0; self.batches.len()], vec![0.0; self.batches.len()]);
        for _ in 0..CONFIRMATIONS {
            let times = self.race(entrant, true)?;
            let (default, best, new) = (&times[0], &times[times.len() - 2], &times[times.len() - 1]);
            if [default, best].iter().any(|before| speed_up(&self.batches, before, new) <= LEAST_GAIN) {
                return Ok(false);
            }
            for (means, times) in [(&mut default_us, default), (&mut entrant_us, new)] {
                means.iter_mut().zip(times).for_each(|(mean, time)| *mean += time / CONFIRMATIONS as f64);
            }
        }
        let never_slower = default_us.iter().zip(&entrant_us).all(|(default, new)| *new <= MOST_LOSS * default);
        if never_slower {
            (self.default_us, self.best_us) = (default_us, entrant_us);
        }
        Ok(never_slower)
    }

    /// µs by arm and batch size. The arms are the default, if it is the best or `with_default`; the best; the entrants.
    fn race(&mut self, entrants: &mut [(Variant, R::Kernels)], with_default: bool) -> Result<Vec<Vec<f64>>> {
        let default = (with_default || self.winner.is_none()).then_some(&mut self.default);
        let mut arms: Vec<_> = default.into_iter().chain(&mut self.winner).chain(entrants).collect();
        let mut times = vec![Vec::new(); arms.len()];
        for (batch, &rounds) in self.rounds.iter().enumerate() {
            let mut rounds = vec![vec![0.0; arms.len()]; rounds];
            for (number, round) in rounds.iter_mut().enumerate() {
                for arm in (0..round.len()).map(|turn| (turn + number) % times.len()) {
                    in_time(self.deadline)?;
                    round[arm] = self.rig.time(&mut arms[arm].1, batch)?;
                }
            }
            // A neighbour's load comes and goes, so each time counts relative to the others of its round.
            let pace = |round: &Vec<f64>| median(round.iter().copied());
            let usual = median(rounds.iter().map(pace));
            for (arm, times) in times.iter_mut().enumerate() {
                times.push(median(rounds.iter().map(|round| round[arm] * (usual / pace(round)))));
            }
        }
        Ok(times)
    }

    /// The reference is too slow for whole batches, so the other tokens are compared with the default's.
    fn check(&mut self, variant: &Variant, kernels: &mut R::Kernels) -> Result<()> {
        let tolerance = variant.options.precision.tolerance();
        for (batch, [first_token, whole]) in self.truths.iter().enumerate() {
            in_time(self.deadline)?;
            let output = self.rig.output(kernels, batch)?;
            let verdict = check_close(&output, first_token, tolerance).and(check_close(&output, whole, tolerance));
            verdict.with_context(|| format!("it is wrong at batch {}", self.batches[batch]))?;
        }
        // `--reproducible` ignores a tuned tier, so only schedules must keep the bits.
        let same_tier = variant.options.isa == self.default.0.options.isa;
        ensure!(!same_tier || self.rig.reproducible_bits(kernels)? == self.bits, "it changes the reproducible bits");
        Ok(())
    }
}

fn in_time(deadline: Instant) -> Result<(), OutOfTime> {
    if Instant::now() < deadline { Ok(()) } else { Err(OutOfTime) }
}

fn check_close(output: &[f32], expected: &[f64], tolerance: f64) -> Result<()> {
    let error = Accuracy::of(&output[..expected.len()], expected, expected.len()).worst();
    ensure!(error <= tolerance, "its error is {error:.1e}, above {tolerance:.1e}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Kernels that behave as their labels say. They count the times that they are timed.
    struct Fake;

    impl Rig for Fake {
        type Kernels = (String, usize);

        fn compile(&self, variants: &[Variant]) -> Vec<Result<Self::Kernels>> {
            let compile = |label: &String| (label != "broken").then(|| (label.clone(), 0)).context("syntax error");
            variants.iter().map(|variant| compile(&variant.label)).collect()
        }

        fn time(&mut self, (label, timings): &mut Self::Kernels, batch: usize) -> Result<f64> {
            *timings += 1;
            Ok(match label.as_str() {
                "default" => 100.0,
                "good" => 80.0,
                "fair" => 90.0,
                "lucky" if *timings > 2 * MOST_ROUNDS => 101.0,
                "lopsided" if batch == 1 => 110.0,
                _ => 50.0,
            })
        }

        fn output(&mut self, (label, _): &mut Self::Kernels, _: usize) -> Result<Vec<f32>> {
            Ok(vec![1.0, if label == "wrong" { 2.0 } else { 1.0 }])
        }

        fn expected(&self, _: usize) -> Result<Vec<f64>> {
            Ok(vec![1.0])
        }

        fn reproducible_bits(&mut self, (label, _): &mut Self::Kernels) -> Result<Vec<u32>> {
            Ok(vec![u32::from(label == "reordered")])
        }
    }

    fn variant(label: &str) -> Variant {
        Variant { label: label.into(), schedule: Schedule::default(), options: Options::default() }
    }

    fn sweep() -> Sweep<Fake> {
        Sweep::new(Fake, &[1, 8], variant("default"), Instant::now() + Duration::from_secs(600)).unwrap()
    }

    #[test]
    fn faulty_variants_are_reported_and_the_fastest_right_one_wins() {
        let mut sweep = sweep();
        let promising = sweep.contest(["broken", "wrong", "reordered", "fair", "good"].map(variant).into()).unwrap();
        assert_eq!(promising, ["fair"]);
        for (trial, cause) in sweep.trials.iter().zip(["syntax error", "wrong at batch 1", "reproducible"]) {
            assert!(trial.skipped.as_ref().unwrap().contains(cause));
        }
        sweep.contest(vec![variant("fair")]).unwrap();
        assert_eq!((sweep.best().label.as_str(), sweep.best_us.clone()), ("good", vec![80.0; 2]));
    }

    #[test]
    fn neither_luck_nor_a_loss_at_one_batch_size_wins() {
        for label in ["lucky", "lopsided"] {
            let mut sweep = sweep();
            sweep.contest(vec![variant(label)]).unwrap();
            assert!(sweep.trials[0].speed_up.unwrap() > 1.3);
            assert_eq!(sweep.best().label, "default");
        }
    }

    #[test]
    fn the_deadline_ends_a_contest() {
        let mut sweep = sweep();
        sweep.deadline = Instant::now();
        assert!(sweep.contest(vec![variant("good")]).unwrap_err().is::<OutOfTime>());
    }
}
