//! A report as one HTML page, which fetches no script, font or image. Every method escapes the text
//! that it is given.

mod axis;
mod chart;

use std::fmt::Write;

use crate::figures::{Table, amount};
pub use axis::Axis;
pub use chart::{Chart, Line, Mark, Stroke};

const STYLE: &str = include_str!("style.css");

pub struct Page {
    html: String,
}

/// One large figure at the top of a page.
pub struct Tile {
    pub value: String,
    pub caption: String,
    /// Whether the figure is good news, if it is a verdict.
    pub is_good: Option<bool>,
}

impl Tile {
    pub fn new(value: impl Into<String>, caption: impl Into<String>) -> Self {
        Self { value: value.into(), caption: caption.into(), is_good: None }
    }
}

/// The command line of this process, quoted for a shell.
pub fn this_command() -> String {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|it| it.display().to_string()).collect();
    let quoted = arguments.iter().map(|argument| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=,.:/@+".contains(c);
        match !argument.is_empty() && argument.chars().all(is_plain) {
            true => argument.into(),
            false => shlex::try_quote(argument).expect("an argument has no NUL"),
        }
    });
    quoted.fold("penstock".into(), |line, argument| line + " " + &argument)
}

impl Page {
    /// Begins a page about measurements that were taken at `unix_ms`.
    pub fn new(title: &str, unix_ms: i64) -> Self {
        let time = jiff::Timestamp::from_millisecond(unix_ms).ok();
        let time = time.map(|it| it.strftime("%Y-%m-%d %H:%M UTC").to_string()).unwrap_or_default();
        let title = escape(title);
        let html = format!(
            "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
             <link rel=\"icon\" href=\"data:,\"><title>{title}, {time}</title>\
             <style>\n{STYLE}</style></head>\n<body><h1>{title} <small>{time}</small></h1>\n"
        );
        Self { html }
    }

    pub fn finish(self) -> String {
        self.html + "</body></html>\n"
    }

    fn add(&mut self, html: std::fmt::Arguments) {
        writeln!(self.html, "{html}").expect("a string takes any text");
    }

    pub fn heading(&mut self, text: &str) {
        self.add(format_args!("<h2>{}</h2>", escape(text)));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.add(format_args!("<p>{}</p>", escape(text)));
    }

    /// Adds a caveat on the figures.
    pub fn note(&mut self, text: &str) {
        self.add(format_args!("<p class=\"note\">{}</p>", escape(text)));
    }

    /// Adds the command that repeats the measurements.
    pub fn command(&mut self, line: &str) {
        self.add(format_args!("<pre class=\"command\">{}</pre>", escape(line)));
    }

    /// Folds what `add` adds away under `summary`.
    pub fn fold<T>(&mut self, summary: &str, add: impl FnOnce(&mut Self) -> T) -> T {
        self.add(format_args!("<details><summary>{}</summary>", escape(summary)));
        let outcome = add(self);
        self.add(format_args!("</details>"));
        outcome
    }

    /// Adds preformatted text that is folded away under `summary`.
    pub fn details(&mut self, summary: &str, text: &str) {
        self.fold(summary, |page| page.add(format_args!("<pre>{}</pre>", escape(text))));
    }

    pub fn tiles(&mut self, tiles: impl IntoIterator<Item = Tile>) {
        let tiles = joined(tiles, |Tile { value, caption, is_good }| {
            let class = is_good.map_or("plain", |is_good| if is_good { "good" } else { "bad" });
            format!("<div class=\"{class}\"><b>{}</b>{}</div>", escape(&value), escape(&caption))
        });
        self.add(format_args!("<div class=\"tiles\">{tiles}</div>"));
    }

    /// Adds lists of labelled lines, side by side where there is room.
    pub fn facts(&mut self, lists: &[&[(&str, String)]]) {
        let lists = joined(lists, |rows| {
            let rows = joined(*rows, |(label, text)| {
                format!("<dt>{}</dt><dd>{}</dd>", escape(label), escape(text))
            });
            format!("<dl>{rows}</dl>")
        });
        self.add(format_args!("<div class=\"facts\">{lists}</div>"));
    }

    /// Adds a table whose first row is its headings.
    pub fn table(&mut self, table: &Table) {
        let rows = joined(table.iter().enumerate(), |(index, row)| {
            let tag = if index == 0 { "th" } else { "td" };
            format!("<tr>{}</tr>", joined(row, |cell| format!("<{tag}>{}</{tag}>", escape(cell))))
        });
        self.add(format_args!("<div class=\"table\"><table>{rows}</table></div>"));
    }

    /// Adds charts, side by side where there is room. A chart without points is left out.
    pub fn charts(&mut self, charts: impl IntoIterator<Item = Chart>) {
        let figures = joined(charts.into_iter().filter(Chart::has_points), |chart| chart.html());
        self.add(format_args!("<div class=\"charts\">{figures}</div>"));
    }

    /// Adds bar charts, side by side where there is room. Each has a title, and for each bar a name,
    /// a colour's index and a value.
    pub fn bars<'a>(
        &mut self,
        charts: impl IntoIterator<Item = (&'a str, Vec<(String, usize, f64)>)>,
    ) {
        let figures = joined(charts, |(title, bars)| {
            let most = bars.iter().map(|bar| bar.2).fold(f64::MIN_POSITIVE, f64::max);
            let bars = joined(bars, |(name, colour, value)| {
                let (name, width, value) = (escape(&name), 70.0 * value / most, amount(value));
                let class = chart::colour_class(colour);
                format!(
                    "<dt>{name}</dt><dd><i class=\"{class}\" style=\"width:{width:.1}%\"></i>{value}</dd>"
                )
            });
            let title = escape(title);
            format!(
                "<figure><figcaption><b>{title}</b></figcaption><dl class=\"bars\">{bars}</dl></figure>"
            )
        });
        self.add(format_args!("<div class=\"charts\">{figures}</div>"));
    }
}

fn joined<T>(items: impl IntoIterator<Item = T>, html: impl FnMut(T) -> String) -> String {
    items.into_iter().map(html).collect()
}

/// Escapes text for an element's content. No attribute holds a caller's text.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
