//! A disk profile as text.

use std::path::Path;

use penstock_bench::results::summary::Table;
use penstock_client::units::{show_duration, show_size};
use penstock_tuning::disk::{Access, Estimate, Mode, Plan, Profile};

use super::{conclusions, rows};
use crate::output::{columns, labelled};

const WIDTH: usize = 100;

pub fn text(dir: &Path, plan: &Plan, profile: &Profile) -> String {
    let mut sections = vec![labelled([
        ("Directory", dir.display().to_string()),
        ("File", show_size(profile.file_bytes)),
        ("Time", format!("up to {} each", show_duration(plan.time))),
    ])];
    let titled = |title: &str, table| format!("{title}\n{}", grid(table));
    sections.extend(rows::table(profile, false).map(|it| titled("One request at a time", it)));
    sections.extend(warm_against_cold(profile));
    sections.extend(rows::table(profile, true).map(|it| titled("By queue depth, on io_uring", it)));
    sections.extend(rows::notes(profile).iter().map(|note| wrapped(note)));
    let estimate = Estimate::of(profile);
    sections.push(conclusions::HEADING.into());
    let paragraphs = conclusions::paragraphs(profile, &estimate);
    let parts = paragraphs.iter().map(|paragraph| wrapped(paragraph));
    let parts = parts.chain(conclusions::flush_table(&estimate).map(grid));
    sections.extend(parts.map(|part| textwrap::indent(&part, "  ")));
    sections.join("\n\n")
}

/// Wraps at spaces only, since flags and the names of measurements have hyphens.
fn wrapped(text: &str) -> String {
    let options =
        textwrap::Options::new(WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, options)
}

fn grid(mut table: Table) -> String {
    table[0].iter_mut().for_each(|heading| heading.make_ascii_uppercase());
    columns(&table)
}

fn warm_against_cold(profile: &Profile) -> Option<String> {
    let reads = |mode| {
        profile
            .measurements()
            .filter(move |(job, _)| (job.access, job.mode) == (Access::Read, mode))
    };
    let gains = reads(Mode::Warm).filter_map(|(job, warm)| {
        let (_, cold) = reads(Mode::Cold).find(|(other, _)| other.pattern == job.pattern)?;
        let times = warm.bytes_per_second() / cold.bytes_per_second();
        Some(format!("{:?} reads are {times:.1} times as fast warm as cold.", job.pattern))
    });
    gains.reduce(|first, second| format!("{first}\n{second}"))
}
