//! What the operating commands print: text for people, or one JSON document for scripts.
//!
//! A closed pipe silences a command but does not stop it, so its exit status still tells what it did.

use std::fmt::{Debug, Display};
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::CellAlignment::{Left, Right};
use comfy_table::Table;
use serde_json::{Value, json};

#[derive(clap::Args, Clone, Copy)]
pub struct Output {
    /// Print one JSON document, for scripts
    #[arg(long, global = true, display_order = 102)]
    pub json: bool,
}

impl Output {
    /// Prints the JSON under `--json`, and otherwise the text.
    pub fn show(self, text: &str, json: &Value) -> Result<()> {
        if self.json { print(&format!("{json:#}")) } else { print(text) }
    }

    /// Deletes each name until the first failure, and reports what was deleted even after a
    /// failure.
    pub fn delete_each(
        self,
        noun: &str,
        names: &[&str],
        mut delete: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let mut deleted = Vec::new();
        let outcome = names.iter().try_for_each(|name| delete(name).map(|()| deleted.push(name)));
        let lines: String =
            deleted.iter().map(|name| format!("Deleted {noun} {name}.\n")).collect();
        let text = if deleted.is_empty() { format!("Deleted no {noun}.") } else { lines };
        outcome.and(self.show(&text, &json!({ "deleted": deleted })))
    }
}

pub fn print(text: &str) -> Result<()> {
    unless_closed(writeln!(io::stdout(), "{}", text.trim_end()))
}

/// Prints to standard error, and ignores a failure to write.
pub fn print_stderr(text: &str) {
    let _ = writeln!(io::stderr(), "{}", text.trim_end());
}

pub fn unless_closed(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write the output"),
    }
}

/// Escapes control characters, since other clients choose the names of groups and members.
pub fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

fn grid<Row: AsRef<[String]>>(
    rows: impl IntoIterator<Item = Row>,
    right: impl IntoIterator<Item = bool>,
) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    for row in rows {
        table.add_row(row.as_ref().iter().map(|cell| printable(cell)));
    }
    for (column, is_right) in table.column_iter_mut().zip(right) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if is_right { Right } else { Left });
    }
    table.trim_fmt()
}

/// Formats a table. A heading that starts with `>` has its column aligned to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let top = headings.map(|heading| heading.trim_start_matches('>').to_string());
    grid([top].into_iter().chain(rows), headings.map(|heading| heading.starts_with('>')))
}

/// Formats rows that include their headings, with a label on the left and right-aligned figures
/// after it.
pub fn columns(rows: &[Vec<String>]) -> String {
    grid(rows, (0..).map(|column| column > 0))
}

pub fn labelled<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    grid(rows.into_iter().map(|(label, value)| [label.into(), value]), [false; 2])
}

/// Formats labels with their values, and leaves out the labels that have no value.
pub fn labelled_present<const N: usize>(rows: [(&str, Option<String>); N]) -> String {
    labelled(rows.into_iter().filter_map(|(label, value)| Some((label, value?))))
}

/// A variant's name as flags and output spell it, such as `describe-configs`.
pub fn word(variant: impl Debug) -> String {
    let name = format!("{variant:?}");
    let letters = name.char_indices().flat_map(|(at, letter)| {
        [(at > 0 && letter.is_uppercase()).then_some('-'), Some(letter.to_ascii_lowercase())]
    });
    letters.flatten().collect()
}

/// A duration in seconds, to the millisecond.
pub fn in_seconds(length: Duration) -> f64 {
    length.as_millis() as f64 / 1000.0
}

pub fn cells<const N: usize>(values: [&dyn Display; N]) -> [String; N] {
    values.map(ToString::to_string)
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn commas(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    or_dash((!items.is_empty()).then(|| items.join(",")))
}
