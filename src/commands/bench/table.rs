//! Tables for a terminal of 100 columns.

use std::fmt;

/// A column of numbers is aligned to the right, and any other to the left.
pub struct Table {
    title: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: impl ToString, headings: &[&str]) -> Self {
        Self { title: title.to_string(), rows: vec![headings.iter().map(ToString::to_string).collect()] }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

/// Three significant digits, or all the whole ones; a dash for what was not measured.
pub fn figure(value: impl Into<Option<f64>>) -> String {
    let Some(value) = value.into().filter(|value| value.is_finite()) else { return "-".into() };
    format!("{value:.*}", usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995))
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let style = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            let numeric = cells.clone().skip(1).all(|cell| !cell.starts_with(char::is_alphabetic));
            (cells.map(|cell| cell.chars().count()).max().unwrap_or(0), numeric)
        };
        let styles: Vec<_> = (0..self.rows[0].len()).map(style).collect();
        writeln!(f, "{}", self.title)?;
        self.rows.iter().try_for_each(|row| {
            let pad =
                |(cell, &(width, numeric))| if numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") };
            writeln!(f, "{}", row.iter().zip(&styles).map(pad).collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}
