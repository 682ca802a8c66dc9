//! Which of a prefill's missing experts the CPU computes, rather than waiting for them to cross the link.

use std::borrow::Cow;
use std::time::Duration;

use crate::step::floats;
use crate::{Dtype, HostStep};

/// The rows whose arithmetic takes a CPU about as long as reading the expert.
const ROWS_PER_READ: f64 = 8.0;
/// How fast the CPU's cost is forgotten while it is given nothing, so that a slow spell does not last for ever.
const FORGIVENESS: f64 = 0.95;

/// Measured costs, in seconds a byte. Only their ratio matters, which starts at one.
pub struct Rates {
    link: f64,
    cpu: f64,
    /// The reads' worth of work that the CPU was last given.
    cpu_reads: f64,
    /// The size of the copies whose time is yet to be read.
    pub timed_bytes: Option<usize>,
}

impl Default for Rates {
    fn default() -> Self {
        Self { link: 1.0 / 25e9, cpu: 1.0 / 25e9, cpu_reads: 0.0, timed_bytes: None }
    }
}

impl Rates {
    /// Takes experts, those with the fewest rows first, while the CPU would still finish before the link.
    /// `rows` is 0 for an expert that is not missing.
    pub fn choose(&mut self, rows: Vec<usize>) -> Vec<usize> {
        let mut misses: Vec<_> = (0..rows.len()).filter(|&expert| rows[expert] > 0).collect();
        misses.sort_by_key(|&expert| rows[expert]);
        let (mut taken, mut reads) = (0, 0.0);
        for &expert in &misses {
            let more = reads + 1.0 + rows[expert] as f64 / ROWS_PER_READ;
            if more * self.cpu > (misses.len() - taken) as f64 * self.link {
                break;
            }
            (taken, reads) = (taken + 1, more);
        }
        if taken == 0 && !misses.is_empty() {
            self.cpu *= FORGIVENESS;
        }
        self.cpu_reads = reads;
        misses.truncate(taken);
        misses
    }

    pub fn saw_link(&mut self, bytes: usize, time: Duration) {
        self.link = self.link.midpoint(time.as_secs_f64() / bytes as f64);
    }

    pub fn saw_cpu(&mut self, record_bytes: usize, time: Duration) {
        self.cpu = self.cpu.midpoint(time.as_secs_f64() / (self.cpu_reads * record_bytes as f64));
    }
}

/// The tokens that have a route to the CPU's experts, with their other routes skipped.
#[derive(Default)]
pub struct CpuShare {
    /// Each token's place among them, or -1. Empty if the CPU has nothing to do.
    pub rows: Vec<i32>,
    ids: Vec<i32>,
    weights: Vec<f32>,
}

impl CpuShare {
    /// `experts` count from `first_id`.
    pub fn new(experts: &[usize], first_id: usize, ids: &[i32], weights: &[f32], top_k: usize) -> Self {
        let (mut share, mut tokens) = (Self::default(), 0);
        let Some(last) = experts.iter().max() else { return share };
        let mut chosen = vec![false; first_id + last + 1];
        experts.iter().for_each(|expert| chosen[first_id + expert] = true);
        let is_chosen = |id: &i32| chosen.get(*id as usize) == Some(&true);
        // Where most have such a route all take part, since `x` then needs no gathering.
        let all = 2 * ids.chunks(top_k).filter(|ids| ids.iter().any(is_chosen)).count() > ids.len() / top_k;
        for (ids, weights) in ids.chunks(top_k).zip(weights.chunks(top_k)) {
            let takes_part = all || ids.iter().any(is_chosen);
            share.rows.push(if takes_part { tokens } else { -1 });
            if takes_part {
                tokens += 1;
                share.ids.extend(ids.iter().map(|id| if is_chosen(id) { *id } else { -1 }));
                share.weights.extend(weights);
            }
        }
        share
    }

    pub fn tokens(&self) -> usize {
        self.rows.iter().filter(|row| **row >= 0).count()
    }

    /// These tokens' rows of the whole batch's `x`. `room` is kept from layer to layer, since fresh pages would cost
    /// more than the copy.
    pub fn gather<'a>(&self, x: &'a [u8], dtype: Dtype, room: &'a mut Vec<f32>) -> Cow<'a, [f32]> {
        if self.tokens() == self.rows.len() && dtype == Dtype::F32 {
            return floats(x, dtype);
        }
        let rows = x.chunks(x.len() / self.rows.len()).zip(&self.rows).filter(|(_, row)| **row >= 0);
        room.clear();
        rows.for_each(|(bytes, _)| room.extend_from_slice(&floats(bytes, dtype)));
        Cow::Borrowed(room)
    }

    pub fn step<'a>(&'a self, x: &'a [f32]) -> HostStep<'a> {
        HostStep { x, ids: &self.ids, weights: &self.weights }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_takes_the_smallest_experts_and_fewer_when_slow() {
        let (mut rates, rows) = (Rates::default(), vec![500, 1, 0, 8, 900, 2, 300, 700]);
        assert_eq!(rates.choose(rows.clone()), [1, 5, 3]);
        rates.saw_cpu(1 << 20, Duration::from_millis(5));
        assert!(rates.choose(rows.clone()).is_empty());
        assert!((0..100).any(|_| !rates.choose(rows.clone()).is_empty()), "the CPU is tried again");
    }
}
