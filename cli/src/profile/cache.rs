//! `penstock profile cache`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_client::units::{show_duration, show_size};
use penstock_core::{Endpoint, NodeId};
use penstock_tuning::cache::{self, Hits, Outlook, PartitionReport, Report};

use crate::numbers::seconds;
use crate::output::{Output, cells, labelled_present, or_dash, print_stderr, table};
use crate::remote::Remote;

const ROWS_SHOWN: usize = 40;
/// The strip's width in characters. Each character shows two of the report's cells.
const STRIP_WIDTH: usize = 32;
const LEGEND: &str =
    "Oldest on the left: # cached, + mostly, - partly, . on disk. A letter is a group.";

#[derive(clap::Args)]
pub struct Args {
    /// A log directory, Penstock's or Kafka's, to look at in place of a running node
    #[arg(conflicts_with_all = ["http", "broker"])]
    dir: Option<PathBuf>,
    /// The node's http.listener. Without this, the broker at -b is asked for the address
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_http)]
    http: Option<Endpoint>,
    /// The broker to profile, if not the one at -b
    #[arg(long, value_name = "ID", conflicts_with = "http")]
    broker: Option<i32>,
    /// List only this topic's partitions
    #[arg(long)]
    topic: Option<String>,
    /// List every partition, as --json does
    #[arg(long)]
    all: bool,
    /// How long to measure the groups' read rates, if the node has not measured them that long
    /// already
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = seconds)]
    watch: Duration,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

fn parse_http(text: &str) -> Result<Endpoint, &'static str> {
    let address = Endpoint::parse(text.trim_start_matches("http://").trim_end_matches('/'));
    address.filter(|address| !address.host.is_empty()).ok_or("it must be HOST:PORT")
}

pub fn run(args: Args) -> Result<()> {
    let output = args.output;
    let limit = if args.all || output.json { usize::MAX } else { ROWS_SHOWN };
    let mut report = match &args.dir {
        Some(dir) => {
            let mut report = cache::scan_directory(dir)?;
            report.narrow(args.topic.as_deref(), limit);
            report
        }
        None => ask_node(&args, limit)?,
    };
    if let Some(topic) = &args.topic {
        ensure!(report.partition_count > 0, "there is no partition of topic {topic} here");
    }
    report.partitions.retain(|partition| partition.size_bytes > 0 || limit == usize::MAX);
    output.show(&text(&report), &serde_json::to_value(&report)?)
}

fn ask_node(args: &Args, limit: usize) -> Result<Report> {
    let (remote, node) = (&args.remote, args.broker.map(NodeId));
    let address = match &args.http {
        Some(address) => address.clone(),
        None => cache::http_listener_of(&mut remote.connect()?, node, remote.first_address())?,
    };
    let ask = || cache::fetch_report(&address, args.topic.as_deref(), limit, remote.timeout);
    let first = ask()?;
    let watched = Duration::try_from_secs_f64(first.measured_seconds.unwrap_or(0.0));
    let left = args.watch.saturating_sub(watched.unwrap_or_default());
    if first.groups.is_empty() || left.is_zero() {
        return Ok(first);
    }
    print_stderr(&format!("Watching the groups for {}...", show_duration(left)));
    std::thread::sleep(left);
    ask()
}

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

fn text(report: &Report) -> String {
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
        ("History in cache", history),
        ("Room to grow", report.headroom_bytes.map(show_size)),
        ("Hit rate", report.hits.and_then(|hits| hits.hit_rate).map(|rate| percent(Some(rate)))),
    ])];
    if !report.partitions.is_empty() {
        let rows = report.partitions.iter().flat_map(|one| partition_rows(report, one));
        let mut listing = table(["PARTITION", ">SIZE", ">CACHED", ">HISTORY", "STRIP"], rows);
        if let more @ 1.. = report.partition_count - report.partitions.len() {
            listing += &format!("\nand {more} empty or smaller ones, which --all lists");
        }
        sections.push(format!("{listing}\n{LEGEND}"));
    }
    if !report.groups.is_empty() {
        let rows = report.groups.iter().map(|group| {
            let outlook = match (group.outlook, group.falls_out_in_seconds) {
                (Outlook::Out, _) => "reads from the disk".into(),
                (Outlook::Falling, Some(seconds)) => format!("falls out in {}", time(seconds)),
                (Outlook::Safe, _) => "keeps up".into(),
                _ => "in the cache, rate unknown".into(),
            };
            let mark = letter(report, &group.group).to_string();
            [mark, group.group.clone(), group.lag_records.to_string(), outlook]
        });
        sections.push(table(["", "GROUP", ">LAG", "OUTLOOK"], rows));
    }
    sections.extend(hit_table("TOPIC", report.topics.iter().map(|it| (&it.topic, it.hits))));
    sections.extend(hit_table("CLIENT", report.clients.iter().map(|it| (&it.client_id, it.hits))));
    sections.extend(report.notes.iter().map(|note| format!("Note: {}", note.escape_debug())));
    sections.join("\n\n")
}

/// A partition's row with its strip, followed by as many rows as its groups' letters need.
fn partition_rows(report: &Report, partition: &PartitionReport) -> Vec<[String; 5]> {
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
    let first = [
        format!("{}-{}", partition.topic, partition.partition),
        show_size(partition.size_bytes),
        share(partition.resident_bytes, partition.size_bytes),
        or_dash(partition.history_seconds.map(time)),
        strip.collect(),
    ];
    let under = |row| cells([&"", &"", &"", &"", &String::from_iter(row)]);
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
