//! How many guessed experts are worth reading before their step.

use std::time::Instant;

/// A wrong guess takes as much of the disk's time as a right one saves at best.
const LEAST_PRECISION: f64 = 0.6;
/// The share of a read that must fit the idle time for even a sure guess to be worth a slot.
const LEAST_HEAD_START: f64 = 0.1;

pub struct Worth {
    /// Running means: of whether a guess that RAM lacks is right, and of the seconds from the guesses to their step.
    precision: f64,
    idle_seconds: Option<f64>,
    guessed_at: Option<Instant>,
}

impl Default for Worth {
    fn default() -> Self {
        Self { precision: 1.0, idle_seconds: None, guessed_at: None }
    }
}

impl Worth {
    pub fn guessed(&mut self, now: Instant) {
        self.guessed_at = Some(now);
    }

    pub fn stepped(&mut self, now: Instant) {
        let Some(idle) = self.guessed_at.take().map(|then| (now - then).as_secs_f64()) else { return };
        // A pause between requests says nothing of the next step.
        let mean = self.idle_seconds.get_or_insert(idle);
        *mean += (idle.min(2.0 * *mean) - *mean) / 8.0;
    }

    pub fn proved(&mut self, is_right: bool) {
        self.precision += (f64::from(is_right) - self.precision) / 64.0;
    }

    /// The part of a read that outlasts the idle time is lost if the guess is wrong, and gains nothing if it is right.
    /// `read_seconds` is not a positive number until a read has ended.
    pub fn reads(&self, read_seconds: f64) -> usize {
        match self.idle_seconds {
            _ if self.precision < LEAST_PRECISION => 0,
            Some(idle) if read_seconds > 0.0 => (idle / read_seconds + self.precision - LEAST_HEAD_START) as usize,
            _ => usize::MAX,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn reads_fill_the_usual_idle_time() {
        let (mut worth, now) = (Worth::default(), Instant::now());
        let mut after = |steps, idle_us| {
            for _ in 0..steps {
                worth.guessed(now);
                worth.stepped(now + Duration::from_micros(idle_us));
            }
            worth.reads(1e-3)
        };
        assert_eq!([after(50, 3000), after(1, 60_000_000), after(50, 300), after(50, 1)], [3, 4, 1, 0]);
    }
}
