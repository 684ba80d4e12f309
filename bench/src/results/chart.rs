//! Draws line charts as SVG.

use anyhow::Result;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::prelude::*;

use super::summary::count;

const SIZE: (u32, u32) = (1000, 270);
const INK: RGBColor = RGBColor(0x55, 0x5e, 0x69);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
const SHADE: RGBColor = RGBColor(0xf2, 0xf4, 0xf6);

pub(super) struct Line {
    pub name: String,
    pub colour: RGBColor,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub(super) x: Axis,
    /// The chart is shaded from its left edge to this x value.
    pub shaded: f64,
    pub is_logarithmic: bool,
    /// Whether every second line mostly covers the line before it, which is then drawn wider so
    /// that both show.
    pub is_paired: bool,
    pub(super) lines: Vec<Line>,
}

/// An axis that is linear from its first tick to `end`.
#[derive(Clone)]
pub(super) struct Axis {
    pub ticks: Vec<(f64, String)>,
    pub end: f64,
}

fn plain(value: f64) -> String {
    if value >= 1000.0 { count(value.round() as u64) } else { super::rounded(value).to_string() }
}

impl Axis {
    /// An axis from zero, with ticks at round steps.
    pub fn linear(end: f64, most_steps: f64, unit: &str) -> Self {
        let end = if end.is_normal() && end > 0.0 { end } else { 1.0 };
        let decade = 10f64.powf((end / most_steps).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * decade);
        let step = steps.find(|step| end / step <= most_steps).unwrap_or(10.0 * decade);
        let ticks = (0..=(end / step + 1e-9) as u32).map(|index| f64::from(index) * step);
        Self { ticks: ticks.map(|tick| (tick, format!("{}{unit}", plain(tick)))).collect(), end }
    }

    /// An axis for the logarithms of values from `least` to `most`.
    fn logarithmic(least: f64, most: f64) -> Self {
        let factors: &[f64] = if most / least < 100.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let round =
            (-3..=12).flat_map(|power| factors.iter().map(move |it| it * 10f64.powi(power)));
        let round: Vec<_> = round.collect();
        let first = round.iter().rposition(|it| *it <= least).unwrap_or(0).min(round.len() - 2);
        let last = round.iter().position(|it| *it > most).unwrap_or(round.len() - 1).max(first + 1);
        let ticks = round[first..=last].iter().map(|tick| (tick.log10(), plain(*tick))).collect();
        Self { ticks, end: round[last].log10() }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let share = (value - self.range().start) / (self.end - self.range().start);
        from + (share.clamp(0.0, 1.0) * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let ticks = self.ticks.iter().map(|(tick, _)| *tick);
        ticks.filter(|_| !hint.weight().allow_light_points()).collect()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.ticks[0].0..self.end
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|(tick, _)| tick == value).map(|it| it.1.clone()).unwrap_or_default()
    }
}

impl Chart {
    pub fn svg(&self) -> Result<String> {
        // Zero has no logarithm, so latencies are raised to one microsecond, the smallest that is
        // measured.
        let floor = if self.is_logarithmic { 0.001 } else { 0.0 };
        let values = || self.lines.iter().flat_map(|line| &line.points).map(|it| it.1.max(floor));
        let most = values().fold(floor, f64::max);
        let y = match self.is_logarithmic {
            true => Axis::logarithmic(values().fold(most, f64::min), most),
            false => Axis::linear(most * 1.1, 6.0, ""),
        };
        let height =
            |value: f64| if self.is_logarithmic { value.max(floor).log10() } else { value };
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin_top(10)
                .margin_right(32)
                .x_label_area_size(26)
                .y_label_area_size(68)
                .build_cartesian_2d(self.x.clone(), y.clone())?;
            let shaded = [(0.0, y.ticks[0].0), (self.shaded, y.end)];
            chart.draw_series([Rectangle::new(shaded, SHADE.filled())])?;
            let font = ("sans-serif", 15).into_font().color(&INK);
            let mut mesh = chart.configure_mesh();
            mesh.bold_line_style(GRID).axis_style(GRID).label_style(font).draw()?;
            for (index, line) in self.lines.iter().enumerate() {
                let width = if self.is_paired && index % 2 == 0 { 5 } else { 2 };
                let points = line.points.iter().map(|(x, value)| (*x, height(*value)));
                chart.draw_series(LineSeries::new(points, line.colour.stroke_width(width)))?;
            }
            area.present()?;
        }
        Ok(svg)
    }
}
