//! Rows per expert: read from a file, or drawn as unevenly as real prompts give them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ftgen_formats::limits;

const EXPERTS: usize = 256;
const ACTIVE: usize = 238;
const ROWS: usize = 31_440;
const MOST_ROWS: usize = 1 << 20;

/// Whole numbers, one per expert, between spaces, commas or lines. `#` starts a comment.
pub fn read(path: &Path) -> Result<Vec<usize>> {
    let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
    text.and_then(|text| parse(&text)).with_context(|| format!("cannot use the counts in {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<usize>> {
    let lines = text.lines().flat_map(|line| line.split('#').next());
    let words = lines.flat_map(|line| line.split([',', ' ', '\t'])).filter(|word| !word.is_empty());
    let count = |word: &str| word.parse::<u32>().with_context(|| format!("{word:?} is not a number of rows"));
    let counts: Vec<_> = words.map(|word| Ok(count(word)? as usize)).collect::<Result<_>>()?;
    let (experts, rows) = (counts.len(), counts.iter().sum::<usize>());
    ensure!((1..=limits::EXPERTS).contains(&experts), "{experts} experts; the limit is 1 to {}", limits::EXPERTS);
    ensure!((1..=MOST_ROWS).contains(&rows), "{rows} rows; the limit is 1 to {MOST_ROWS}");
    Ok(counts)
}

/// The quantiles of a Weibull distribution of shape one half, in a seeded order: the median expert gets about 30 rows
/// and the hottest about 2,500.
pub fn skewed() -> Vec<usize> {
    let share = |rank: usize| ((rank as f64 + 0.5) / ACTIVE as f64).ln().powi(2);
    let scale = (ROWS - ACTIVE) as f64 / (0..ACTIVE).map(share).sum::<f64>();
    let mut counts: Vec<_> = (0..ACTIVE).map(|rank| 1 + (scale * share(rank)) as usize).collect();
    let missing = ROWS - counts.iter().sum::<usize>();
    counts[..missing].iter_mut().for_each(|count| *count += 1);
    counts.resize(EXPERTS, 0);
    fastrand::Rng::with_seed(0).shuffle(&mut counts);
    counts
}

/// Each row's expert.
pub fn ids(counts: impl IntoIterator<Item = usize>) -> Vec<i32> {
    counts.into_iter().zip(0..).flat_map(|(count, expert)| std::iter::repeat_n(expert, count)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_counts_have_the_stated_shape() {
        let mut counts = skewed();
        counts.sort_unstable();
        let active = counts.iter().filter(|count| **count > 0).count();
        assert_eq!((counts.len(), active, counts.iter().sum()), (EXPERTS, ACTIVE, ROWS));
        assert!((22..=32).contains(&counts[EXPERTS / 2]) && (2300..2700).contains(&counts[EXPERTS - 1]), "{counts:?}");
    }

    #[test]
    fn bad_counts_are_named() {
        assert_eq!(parse("# rows\n3, 0\n7 # hot\n").unwrap(), [3, 0, 7]);
        for (text, cause) in [("", "0 experts"), ("0 0", "0 rows"), ("4 -1", "\"-1\""), ("4000000000", "the limit")] {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
