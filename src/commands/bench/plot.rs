//! Draws results as one SVG picture.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ftgen_core::output::{Inputs, Output};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: u32 = 960;
const PANEL_HEIGHT: u32 = 380;
const LEGEND_WIDTH: u32 = 210;
const FONT: &str = "sans-serif";
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];

/// Values over evenly spaced categories, such as formats or batch sizes.
#[derive(Default)]
pub struct Chart {
    pub title: String,
    pub x_label: &'static str,
    pub y_label: &'static str,
    /// Bars, rather than lines.
    pub bars: bool,
    /// (series, category, value). Series and categories are drawn in the order in which they first appear.
    pub points: Vec<(String, String, f64)>,
    /// A named horizontal line, such as a ceiling.
    pub level: Option<(String, f64)>,
}

/// Refuses a path before the measuring rather than after it.
pub fn destination(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg")), "the name must end in .svg");
    Output::new(&path, &Inputs::default())?;
    // No input of a benchmark is a picture, whatever a link may call it.
    let mut start = Vec::new();
    if path.is_file() {
        std::fs::File::open(&path)?.take(1024).read_to_end(&mut start)?;
    }
    ensure!(
        start.is_empty() || String::from_utf8_lossy(&start).contains("<svg"),
        "a file that is no picture has that name"
    );
    Ok(path)
}

pub fn write(path: &Path, hardware: &str, charts: &[Chart]) -> Result<()> {
    let mut svg = String::new();
    {
        let size = (WIDTH, 30 + PANEL_HEIGHT * charts.len() as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (heading, body) = page.split_vertically(30);
        heading.draw_text(hardware, &(FONT, 16).into_font().color(&COLOURS[6]), (16, 10))?;
        charts
            .iter()
            .zip(body.split_evenly((charts.len().max(1), 1)))
            .try_for_each(|(chart, area)| chart.draw(&area))?;
        page.present()?;
    }
    Ok(Output::new(path, &Inputs::default())?.write(svg.as_bytes())?)
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

impl Chart {
    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let points = || self.points.iter().filter(|point| point.2.is_finite());
        let (series, categories) = (distinct(points().map(|point| &point.0)), distinct(points().map(|point| &point.1)));
        let top = points().map(|point| point.2).chain(self.level.iter().map(|level| level.1)).fold(1e-9, f64::max);
        let span = categories.len().max(1) as f64;
        // Names that would collide are turned upright.
        let longest = categories.iter().map(|name| name.len() as u32).max().unwrap_or(0);
        let crowded = 7 * (longest + 1) * categories.len() as u32 > WIDTH - LEGEND_WIDTH - 100;

        let (left, legend) = area.split_horizontally(WIDTH - LEGEND_WIDTH);
        let mut chart = ChartBuilder::on(&left)
            .caption(&self.title, (FONT, 20))
            .margin(12)
            .x_label_area_size(if crowded { 34 + 7 * longest } else { 46 })
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..span, 0.0..1.08 * top)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().x_labels(0).max_light_lines(0).bold_line_style(BLACK.mix(0.1)).label_style((FONT, 15));
        mesh.x_desc(self.x_label)
            .y_desc(self.y_label)
            .y_label_formatter(&|value| (*value as f32).to_string())
            .draw()?;
        for (index, name) in categories.iter().enumerate() {
            let (turn, anchor) = match crowded {
                true => (FontTransform::Rotate270, Pos::new(HPos::Right, VPos::Center)),
                false => (FontTransform::None, Pos::new(HPos::Center, VPos::Top)),
            };
            let label =
                Text::new(name.to_string(), (0, 8), (FONT, 15).into_font().transform(turn).color(&BLACK).pos(anchor));
            chart.plotting_area().draw(&(EmptyElement::at((index as f64 + 0.5, 0.0)) + label))?;
        }

        let key = |row: usize, name: &str, height: i32, colour: RGBColor| {
            let y = 56 + 20 * row as i32;
            legend.draw(&Rectangle::new([(0, y - height), (16, y + height)], colour.filled()))?;
            legend.draw_text(name, &(FONT, 15).into(), (22, y - 6))
        };
        for (index, name) in series.iter().enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let place = |category| categories.iter().position(|other| *other == category).unwrap_or(0) as f64;
            let values = || points().filter(|point| point.0 == **name).map(|point| (place(&point.1) + 0.5, point.2));
            if self.bars {
                let width = 0.8 / series.len() as f64;
                let edge = |centre: f64, side: usize| centre - 0.4 + (index + side) as f64 * width;
                let bar = |(x, y)| Rectangle::new([(edge(x, 0), 0.0), (edge(x, 1), y)], colour.filled());
                chart.draw_series(values().map(bar))?;
            } else {
                chart.draw_series([PathElement::new(values().collect::<Vec<_>>(), colour.stroke_width(2))])?;
                chart.draw_series(values().map(|point| Circle::new(point, 4, colour.filled())))?;
            }
            key(index, name, 5, colour)?;
        }
        if let Some((name, value)) = &self.level {
            chart.draw_series([PathElement::new([(0.0, *value), (span, *value)], BLACK.stroke_width(2))])?;
            key(series.len(), name, 1, BLACK)?;
        }
        Ok(())
    }
}
