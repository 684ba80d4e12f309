//! Draws line charts as SVG. Positions are percentages and colours are CSS classes, so one drawing
//! suits any width and either colour scheme, and its text keeps its size.

use super::axis::{Axis, Scale};
use super::{escape, joined};

/// How many colours the style sheet has.
const COLOURS: usize = 7;
/// A line with at most this many points has a dot on each.
const MAX_DOTS: usize = 32;

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    pub marks: Vec<Mark>,
    /// The chart is shaded from its left edge to this x value, for the reason given.
    pub shade: Option<(f64, String)>,
}

pub struct Line {
    pub name: String,
    /// An index into the palette.
    pub colour: usize,
    pub stroke: Stroke,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub enum Stroke {
    Solid,
    Dashed,
    Dotted,
}

/// A ring around one point, with a word beside it.
pub struct Mark {
    pub text: String,
    pub colour: usize,
    pub point: (f64, f64),
}

pub(super) fn colour_class(colour: usize) -> String {
    format!("c{}", colour % COLOURS)
}

impl Line {
    pub fn new(name: &str, colour: usize, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let points = points.into_iter().filter(|(x, y)| x.is_finite() && y.is_finite()).collect();
        Self { name: name.into(), colour, stroke: Stroke::Solid, points }
    }

    pub fn with_stroke(self, stroke: Stroke) -> Self {
        Self { stroke, ..self }
    }

    fn class(&self) -> String {
        let stroke = ["solid", "dashed", "dotted"][self.stroke as usize];
        format!("{} {stroke}", colour_class(self.colour))
    }

    fn svg(&self, x: &Scale, y: &Scale) -> String {
        let places = || self.points.iter().map(|it| (x.percent(it.0), 100.0 - y.percent(it.1)));
        let points = joined(places(), |(x, y)| format!("{x:.2},{y:.2} "));
        let dots = joined(places().filter(|_| self.points.len() <= MAX_DOTS), |(x, y)| {
            format!("<circle cx=\"{x:.2}%\" cy=\"{y:.2}%\" r=\"3\"/>")
        });
        format!(
            "<g class=\"{}\"><svg viewBox=\"0 0 100 100\" preserveAspectRatio=\"none\">\
             <polyline points=\"{points}\"/></svg>{dots}</g>",
            self.class()
        )
    }
}

impl Mark {
    fn svg(&self, x: &Scale, y: &Scale) -> String {
        let (x, y) = (x.percent(self.point.0), 100.0 - y.percent(self.point.1));
        let (anchor, dx) = if x > 25.0 { ("end", -9) } else { ("start", 9) };
        format!(
            "<g class=\"mark {}\"><circle cx=\"{x:.2}%\" cy=\"{y:.2}%\" r=\"8\"/>\
             <text x=\"{x:.2}%\" y=\"{y:.2}%\" dx=\"{dx}\" dy=\"-9\" text-anchor=\"{anchor}\">{}</text></g>",
            colour_class(self.colour),
            escape(&self.text)
        )
    }
}

impl Chart {
    /// A chart of the lines that have points.
    pub fn new(title: &str, x: Axis, y: Axis, lines: impl IntoIterator<Item = Line>) -> Self {
        let lines = lines.into_iter().filter(|line| !line.points.is_empty()).collect();
        Self { title: title.into(), x, y, lines, marks: Vec::new(), shade: None }
    }

    pub(super) fn has_points(&self) -> bool {
        !self.lines.is_empty()
    }

    pub(super) fn html(&self) -> String {
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let (x, y) = (self.x.fit(points().map(|it| it.0)), self.y.fit(points().map(|it| it.1)));
        let mut legend = joined(&self.lines, |line| {
            format!("<span><i class=\"{}\"></i>{}</span>", line.class(), escape(&line.name))
        });
        let mut svg = String::new();
        if let Some((end, reason)) = &self.shade {
            legend += &format!("<span><i class=\"shade\"></i>{}</span>", escape(reason));
            svg += &format!("<rect width=\"{:.2}%\" height=\"100%\"/>", x.percent(*end));
        }
        svg += &grid(&x, &y);
        svg += &joined(&self.lines, |line| line.svg(&x, &y));
        svg += &joined(&self.marks, |mark| mark.svg(&x, &y));
        let [title, x, y] = [&self.title, &self.x.label, &self.y.label].map(|text| escape(text));
        format!(
            "<figure><figcaption><b>{title}</b>{legend}</figcaption><div class=\"plot\">\
             <span class=\"y\">{y}</span><svg role=\"img\"><title>{title}</title>{svg}</svg>\
             <span class=\"x\">{x}</span></div></figure>\n"
        )
    }
}

fn grid(x: &Scale, y: &Scale) -> String {
    let columns = joined(&x.ticks, |(tick, text)| {
        let (x, text) = (x.percent(*tick), escape(text));
        format!(
            "<line x1=\"{x:.2}%\" x2=\"{x:.2}%\" y2=\"100%\"/>\
             <text x=\"{x:.2}%\" y=\"100%\" dy=\"20\" text-anchor=\"middle\">{text}</text>"
        )
    });
    let rows = joined(&y.ticks, |(tick, text)| {
        let (y, text) = (100.0 - y.percent(*tick), escape(text));
        format!(
            "<line y1=\"{y:.2}%\" y2=\"{y:.2}%\" x2=\"100%\"/>\
             <text y=\"{y:.2}%\" dx=\"-7\" dy=\"4\" text-anchor=\"end\">{text}</text>"
        )
    });
    columns + &rows
}
