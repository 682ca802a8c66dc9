//! Rows per expert: read from a file, or drawn as unevenly as real prompts give them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ftgen_core::Size;
use ftgen_formats::limits;

const EXPERTS: usize = 256;
const ACTIVE: usize = 238;
const ROWS: usize = 31_440;
const MOST_BYTES: u64 = 1 << 20;
const MOST_ROWS: usize = 1 << 20;
/// What programs write in the place of a number. The first kind would pass for a comment, the second for a heading.
const CELL_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];
const NO_VALUES: [&str; 4] = ["n/a", "na", "null", "none"];

/// Whole numbers, one per expert, in a row, a column or a grid. `#` starts a comment.
pub fn read(path: &Path) -> Result<Vec<usize>> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "the file is larger than {}, the limit", Size(MOST_BYTES));
        parse(&encoding_rs::UTF_8.decode(&bytes).0)
    };
    read().with_context(|| format!("cannot use the counts in {}", path.display()))
}

/// A spreadsheet's error that fills a cell, where the line's comment would begin. Later ones are that comment's text.
fn cell_error(line: &str) -> Option<&'static str> {
    let cell = line[line.find('#')?..].split([',', ';', '\t', '"']).next()?.trim_end();
    CELL_ERRORS.into_iter().find(|&error| error == cell)
}

/// Each line's number and cells, up to the last line that has any. A line of nothing but a comment is left out.
fn rows(text: &str) -> Result<Vec<(usize, Vec<String>)>> {
    let text = text.replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        if let Some(error) = cell_error(line) {
            bail!("line {number} has {error} in the place of a number");
        }
    }
    let lines =
        (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim_start_matches([' ', '"']).starts_with('#'));
    let lines: Vec<_> = lines.map(|(number, line)| (number, line.split('#').next().unwrap_or_default())).collect();
    let delimiter =
        [';', '\t'].into_iter().find(|&own| lines.iter().any(|(_, line)| line.contains(own))).unwrap_or(',');
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).trim(csv::Trim::All).delimiter(delimiter as u8);
    let mut rows = Vec::new();
    for (number, line) in lines.into_iter().filter(|(_, line)| !line.starts_with("sep=")) {
        let record = reader.from_reader(line.as_bytes()).into_records().next().transpose()?.unwrap_or_default();
        rows.push((number, record.iter().map(String::from).collect::<Vec<_>>()));
    }
    let is_filled = |(_, cells): &(usize, Vec<String>)| cells.iter().any(|cell| !cell.is_empty());
    rows.truncate(rows.iter().rposition(is_filled).map_or(0, |last| last + 1));
    Ok(rows)
}

/// A spreadsheet may write 30 as 30.0. In 1.000 the point may as well part the thousands.
fn count(word: &str) -> Result<usize> {
    let (whole, fraction) = word.split_once(['.', ',']).unwrap_or((word, ""));
    ensure!(
        fraction.len() != 3,
        "{word:?} may have a decimal point or a mark between thousands; save it as digits alone"
    );
    let number = whole.parse::<u32>().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'));
    Ok(number.with_context(|| format!("{word:?} is not a number of rows"))? as usize)
}

/// Titles and headings begin with letters.
fn is_heading(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.is_empty() || cell.starts_with(char::is_alphabetic))
}

/// The line above a column's first number may be its heading, or a first count that is missing or damaged.
fn check_line_above_column(above: &[(usize, Vec<String>)]) -> Result<()> {
    let Some((line, cells)) = above.last() else { return Ok(()) };
    let text = cells.concat();
    let is_count = |word: &str| word.parse::<f64>().is_ok() || NO_VALUES.contains(&word.to_lowercase().as_str());
    ensure!(
        !text.split_whitespace().any(is_count),
        "line {line}: {text:?} is not a number of rows; if it is a heading, put # before it"
    );
    let only_blank_lines = above.iter().all(|(_, cells)| cells.is_empty());
    ensure!(
        !text.is_empty() || only_blank_lines,
        "line {line} is empty; remove it, or write 0 for an expert without rows"
    );
    Ok(())
}

fn parse(text: &str) -> Result<Vec<usize>> {
    let mut rows = rows(text)?;
    let first = rows.iter().position(|(_, cells)| !is_heading(cells)).unwrap_or(rows.len());
    let is_one_column =
        rows[first..].iter().all(|(_, cells)| cells.iter().flat_map(|cell| cell.split_whitespace()).count() <= 1);
    if is_one_column {
        check_line_above_column(&rows[..first])?;
    }
    let headings = rows
        .drain(..first)
        .map(|(_, cells)| cells.into_iter().filter(|cell| !cell.is_empty()).count())
        .rfind(|&count| count > 0);
    ensure!(
        headings.is_none_or(|count| count == 1) || rows.len() == 1,
        "it has several named columns; save the counts' column alone"
    );

    // A spreadsheet pads its rows to the widest that it has ever had.
    let width = rows
        .iter()
        .filter_map(|(_, cells)| cells.iter().rposition(|cell| !cell.is_empty()))
        .max()
        .map_or(0, |last| last + 1);
    let mut counts = Vec::new();
    for (index, (line, cells)) in rows.iter().enumerate() {
        let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        // A line that was typed may end in its delimiter, and a grid's last row may be short.
        let is_open_ended =
            index + 1 == rows.len() || (!is_one_column && cells.len() == filled + 1 && cells.len() != width);
        let cells = &cells[..if is_open_ended { filled } else { cells.len().min(width) }];
        ensure!(!cells.is_empty() || !is_one_column, "line {line} is empty; write 0 for an expert without rows");
        for (column, cell) in (1..).zip(cells) {
            ensure!(!cell.is_empty(), "cell {column} of line {line} is empty; write 0 for an expert without rows");
            counts.extend(
                cell.split(' ')
                    .filter(|word| !word.is_empty())
                    .map(count)
                    .collect::<Result<Vec<_>>>()
                    .with_context(|| format!("line {line}"))?,
            );
        }
    }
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
    fn counts_are_read_as_people_save_them() {
        let forms = [
            "# rows\n30, 0\n7 # hot\n",
            "30 0 7",
            "# the second was #N/A, so it is 0\n30\n0 # was #N/A\n#N/A became 0 above\n7",
            "# rows\n\n30\n0\n7",
            "Layer 5\n\nrows\n30\n0\n7",
            "30;0;7;;\r\n;;;;\r\n",
            "30\r0\r7\r",
            "30.0\n0.0\n7.00\n\n",
            "rows\n\"30\"\n0\n7",
            "sep=;\nA title;;\n30,0;0;7",
            "a\tb\tc\n30\t0\t7\n",
            "30,0,\n7,\n",
            "30,,\n0,,\n7,,\n",
        ];
        for text in forms {
            assert_eq!(parse(text).unwrap_or_else(|error| panic!("{text:?}: {error}")), [30, 0, 7], "{text:?}");
        }
    }

    #[test]
    fn bad_counts_are_named() {
        for (text, cause) in [
            ("", "0 experts"),
            ("0 0", "0 rows"),
            ("4 -1", "\"-1\""),
            ("4000000000", "the limit"),
            ("3,,7", "cell 2 of line 1 is empty"),
            ("3\n\n7", "line 2 is empty"),
            ("\"\"\n0\n7", "line 1 is empty"),
            ("rows\n\n0\n7", "line 2 is empty"),
            ("rows\nNaN\n0\n7", "line 2: \"NaN\""),
            ("N/A\n0\n7", "line 1: \"N/A\""),
            ("about 30\n0\n7", "if it is a heading"),
            ("30\n#DIV/0!\n7", "line 2 has #DIV/0!"),
            ("30;\"#N/A\";7", "line 1 has #N/A"),
            ("3,\n5,7", "cell 2 of line 1 is empty"),
            ("1.000\n7", "thousands"),
            ("2.5", "\"2.5\""),
            ("expert,rows\n0,30\n1,7", "several named columns"),
        ] {
            let message = format!("{:#}", parse(text).unwrap_err());
            assert!(message.contains(cause), "{text:?}: {message}");
        }
    }
}
