//! A page cache report as text.

use std::time::Duration;

use penstock_client::units::{show_duration, show_size};
use penstock_tuning::cache::{GroupOutlook, Hits, Outlook, PartitionReport, Report};

use crate::output::{cells, labelled_present, or_dash, table};

/// The strip's width in characters. Each character shows two of the report's cells.
const STRIP_WIDTH: usize = 32;
const LEGEND: &str =
    "Oldest on the left: # cached, + mostly, - partly, . on disk. A letter is a group.";

fn time(seconds: f64) -> String {
    let whole = if seconds < 1.0 { seconds } else { seconds.round() };
    show_duration(Duration::try_from_secs_f64(whole).unwrap_or(Duration::MAX))
}

fn percent(share: Option<f64>) -> String {
    or_dash(share.map(|share| format!("{:.1}%", (share * 1e3).floor() / 10.0)))
}

fn share(part: u64, whole: u64) -> String {
    percent((whole > 0).then(|| part as f64 / whole as f64))
}

/// The letter that marks a group. Once the alphabet runs out, groups share `*`.
fn letter(report: &Report, group: &str) -> char {
    let place = report.groups.iter().position(|one| one.group == group);
    place.and_then(|place| ('A'..='Z').chain('a'..='z').nth(place)).unwrap_or('*')
}

/// Formats a report, with at most `limit` topics.
pub fn text(report: &Report, limit: usize) -> String {
    let has_nodes = report.nodes.len() > 1;
    let (size, resident) = (report.size_bytes, report.resident_bytes);
    let history = report.history_seconds.map(|seconds| match report.holds_everything {
        true => format!("{}, which is all there is", time(seconds)),
        false => time(seconds),
    });
    let cached =
        format!("{} of {} ({})", show_size(resident), show_size(size), share(resident, size));
    let mut sections = vec![labelled_present([
        ("Node", report.node_id.map(|id| id.to_string())),
        ("Cached", Some(cached)),
        ("In the bucket", (report.bucket_bytes > 0).then(|| show_size(report.bucket_bytes))),
        ("History in cache", history),
        ("Room to grow", report.headroom_bytes.filter(|_| !has_nodes).map(show_size)),
        ("Hit rate", report.hits.and_then(|hits| hits.hit_rate).map(|rate| percent(Some(rate)))),
    ])];
    sections.extend(has_nodes.then(|| node_table(report)));
    sections.extend(topic_table(report, limit));
    sections.extend(tier_table(report, limit));
    if !report.partitions.is_empty() {
        let rows = report.partitions.iter().flat_map(|one| partition_rows(report, one));
        let mut listing = match has_nodes {
            true => table(["PARTITION", "NODE", ">SIZE", ">CACHED", ">HISTORY", "STRIP"], rows),
            false => table(
                ["PARTITION", ">SIZE", ">CACHED", ">HISTORY", "STRIP"],
                rows.map(|[name, _, size, cached, history, strip]| {
                    [name, size, cached, history, strip]
                }),
            ),
        };
        if let more @ 1.. = report.partition_count.saturating_sub(report.partitions.len()) {
            listing += &format!("\nand {more} empty or smaller ones, which --all lists");
        }
        sections.push(format!("{listing}\n{LEGEND}"));
    }
    if !report.groups.is_empty() {
        let rows = report.groups.iter().map(|group| {
            let mark = letter(report, &group.group).to_string();
            [mark, group.group.clone(), group.lag_records.to_string(), outlook(group)]
        });
        sections.push(table(["", "GROUP", ">LAG", "OUTLOOK"], rows));
    }
    sections.extend(hit_table("TOPIC", report.topics.iter().map(|it| (&it.topic, it.hits))));
    sections.extend(hit_table("CLIENT", report.clients.iter().map(|it| (&it.client_id, it.hits))));
    sections.extend(report.notes.iter().map(|note| format!("Note: {}", note.escape_debug())));
    sections.join("\n\n")
}

fn outlook(group: &GroupOutlook) -> String {
    let words = match (group.outlook, group.falls_out_in_seconds, group.is_stopped) {
        (Outlook::Out, _, false) => "reads from the disk".into(),
        (Outlook::Out, _, true) => "will resume from the disk".into(),
        (Outlook::Falling, Some(seconds), _) => format!("falls out in {}", time(seconds)),
        (Outlook::Safe, ..) => "keeps up".into(),
        (_, _, true) => "nothing is evicting its records".into(),
        (_, _, false) => "in the cache, rate unknown".into(),
    };
    if group.is_stopped { format!("stopped, {words}") } else { words }
}

fn node_table(report: &Report) -> String {
    let rows = report.nodes.iter().map(|node| {
        [
            node.node_id.to_string(),
            node.size_bytes.map_or("no report".into(), show_size),
            share(node.resident_bytes.unwrap_or(0), node.size_bytes.unwrap_or(0)),
            or_dash(node.history_seconds.map(time)),
            or_dash(node.headroom_bytes.map(show_size)),
            percent(node.hits.and_then(|hits| hits.hit_rate)),
        ]
    });
    table(["NODE", ">SIZE", ">CACHED", ">HISTORY", ">ROOM", ">HITS"], rows)
}

/// The totals of the `limit` largest topics, largest first.
fn topic_table(report: &Report, limit: usize) -> Option<String> {
    let mut totals: Vec<_> = report.topic_totals.iter().collect();
    totals.sort_by_key(|total| std::cmp::Reverse(total.size_bytes));
    let rows = totals.iter().take(limit).map(|total| {
        [
            total.topic.clone(),
            total.replicas.to_string(),
            show_size(total.size_bytes),
            show_size(total.resident_bytes),
            share(total.resident_bytes, total.size_bytes),
            share(total.leader_resident_bytes, total.leader_size_bytes),
            or_dash(total.history_seconds.map(time)),
        ]
    });
    let headings =
        ["TOPIC", ">REPLICAS", ">SIZE", ">IN-CACHE", ">CACHED", ">ON-LEADERS", ">HISTORY"];
    let mut listing = table(headings, rows);
    if let more @ 1.. = totals.len().saturating_sub(limit) {
        listing += &format!("\nand {more} smaller ones, which --all lists");
    }
    (!totals.is_empty()).then_some(listing)
}

/// What the leaders of the `limit` largest tiered topics have in each tier.
fn tier_table(report: &Report, limit: usize) -> Option<String> {
    let mut totals = Vec::from_iter(report.topic_totals.iter().filter(|it| it.bucket_bytes > 0));
    totals.sort_by_key(|total| std::cmp::Reverse(total.bucket_bytes));
    let rows = totals.iter().take(limit).map(|total| {
        let [cache, disk, bucket] =
            [total.leader_resident_bytes, total.leader_size_bytes, total.bucket_bytes]
                .map(show_size);
        [total.topic.clone(), cache, disk, bucket]
    });
    (!totals.is_empty())
        .then(|| table(["TIERED TOPIC", ">IN-CACHE", ">ON-DISK", ">IN-BUCKET"], rows))
}

/// A partition's row with its strip, followed by as many rows as its groups' letters need.
fn partition_rows(report: &Report, partition: &PartitionReport) -> Vec<[String; 6]> {
    let chunks = partition.strip.chunks(partition.strip.len().div_ceil(STRIP_WIDTH).max(1));
    let strip = chunks.map(|cells| match cells.iter().sum::<f64>() / cells.len() as f64 {
        1.0.. => '#',
        0.5.. => '+',
        0.0 => '.',
        _ => '-',
    });
    let mut marks = Vec::<[char; STRIP_WIDTH]>::new();
    for reader in partition.groups.iter().filter(|_| partition.size_bytes > 0) {
        let share = reader.position_bytes as f64 / partition.size_bytes as f64;
        let column = ((share * STRIP_WIDTH as f64) as usize).min(STRIP_WIDTH - 1);
        let row = marks.iter().position(|row| row[column] == ' ').unwrap_or(marks.len());
        marks.resize(marks.len().max(row + 1), [' '; STRIP_WIDTH]);
        marks[row][column] = letter(report, &reader.group);
    }
    let role = if partition.is_leader == Some(true) { " leader" } else { "" };
    let first = [
        format!("{}-{}", partition.topic, partition.partition),
        format!("{}{role}", or_dash(partition.node_id)),
        show_size(partition.size_bytes),
        share(partition.resident_bytes, partition.size_bytes),
        or_dash(partition.history_seconds.map(time)),
        strip.collect(),
    ];
    let under = |row| cells([&"", &"", &"", &"", &"", &String::from_iter(row)]);
    [first].into_iter().chain(marks.iter().map(under)).collect()
}

fn hit_table<'a>(heading: &str, rows: impl Iterator<Item = (&'a String, Hits)>) -> Option<String> {
    let rows = rows.map(|(name, hits)| {
        let (cache, disk) = (show_size(hits.cache_bytes), show_size(hits.disk_bytes));
        [name.clone(), cache, disk, percent(hits.hit_rate), percent(hits.recent_hit_rate)]
    });
    let rows: Vec<_> = rows.collect();
    (!rows.is_empty())
        .then(|| table([heading, ">FROM-CACHE", ">FROM-DISK", ">HITS", ">LATELY"], rows))
}
