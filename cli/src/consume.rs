//! `penstock consume`: each record becomes a line of standard output.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use penstock_client::records::{Consumer, Isolation, Polled, Record, Start};
use penstock_client::units::parse_time;
use penstock_client::{Position, TopicPartition};
use penstock_core::Offset;

use crate::decoding::Decoding;
use crate::numbers::{count, signed_count};
use crate::output::{print_stderr, unless_closed};
use crate::record_json::Line;
use crate::remote::Remote;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Where to start in each partition: earliest, latest, an offset, or -N for the last N
    #[arg(short, long, default_value = "earliest", allow_hyphen_values = true)]
    #[arg(value_parser = parse_start)]
    offset: Start,
    /// Start at a time: 2h (ago), 2025-01-31T08:00 (local), 2025-01-31T08:00Z, or epoch milliseconds
    #[arg(long, value_name = "TIME", conflicts_with = "offset", value_parser = parse_time_position)]
    since: Option<Position>,
    /// Wait for new records, and do not stop at the end. Implied by --offset latest
    #[arg(short, long)]
    follow: bool,
    /// Use isolation level read_committed: no aborted records, and nothing past an open transaction
    #[arg(long)]
    committed: bool,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N", value_parser = count::<usize>)]
    count: Option<usize>,
    /// Read only these partitions, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Print each record's key, and then this, before its value. \t is a tab
    #[arg(short = 'K', long, value_name = "TEXT", conflicts_with = "json")]
    #[arg(value_parser = crate::produce::separator())]
    key_separator: Option<String>,
    /// Print each record as a line of JSON, with its key, headers, time, partition and offset
    #[arg(long)]
    json: bool,
    /// Decode Avro, Protobuf and JSON Schema records with this registry's schemas [default:
    /// schema.registry.url of --command-config]
    #[arg(long, value_name = "URL")]
    schema_registry: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

fn parse_start(text: &str) -> Result<Start> {
    Ok(match (text, signed_count(text)) {
        ("earliest", _) => Start::At(Position::Earliest),
        ("latest", _) => Start::At(Position::Latest),
        (_, Ok(offset @ 0..)) => Start::Offset(Offset(offset)),
        (_, Ok(back)) => Start::Last(back.saturating_neg()),
        (_, Err(_)) => bail!("expected earliest, latest or a whole number"),
    })
}

pub fn parse_time_position(text: &str) -> Result<Position> {
    Ok(Position::Time(parse_time(text, &jiff::ZonedDateTime::now())?))
}

pub fn run(args: Args) -> Result<()> {
    let start = args.since.map_or(args.offset, Start::At);
    let follow = args.follow || start == Start::At(Position::Latest);
    let isolation = if args.committed { Isolation::Committed } else { Isolation::Uncommitted };
    let url = args
        .schema_registry
        .clone()
        .map_or_else(|| args.remote.schema_registry(), |it| Ok(Some(it)))?;
    let mut decoding = Decoding::new(url.as_deref())?;
    let client = args.remote.connect()?;
    let mut consumer =
        Consumer::new(client, &args.topic, &args.partition, start, follow, isolation)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut wanted = args.count.unwrap_or(usize::MAX);
    while wanted > 0 {
        let written = match consumer.poll()? {
            Polled::Records(id, mut records) => {
                records.truncate(wanted);
                wanted -= records.len();
                let mut written = Ok(());
                for (at, one) in records {
                    let decoded = [decoding.of(&one.key)?, decoding.of(&one.value)?];
                    written = written.and_then(|()| write(&args, &mut out, &id, at, one, decoded));
                }
                written
            }
            Polled::Missed(id, offsets) => {
                let (first, last) = (offsets.start, offsets.end + -1);
                print_stderr(&format!(
                    "warning: offsets {first} to {last} of {id} were deleted unread"
                ));
                Ok(())
            }
            Polled::Nothing if consumer.is_drained() => out.flush().and_then(|()| check_reader()),
            Polled::Nothing => Ok(()),
            Polled::End => break,
        };
        if written.is_err() {
            return unless_closed(written);
        }
    }
    unless_closed(out.flush())
}

fn write(
    args: &Args,
    out: &mut impl Write,
    id: &TopicPartition,
    offset: Offset,
    record: Record,
    [key, value]: [Option<String>; 2],
) -> io::Result<()> {
    if args.json {
        serde_json::to_writer(&mut *out, &Line::new(id, offset, record).with_decoded(key, value))?;
    } else {
        if let Some(separator) = &args.key_separator {
            out.write_all(&key.map(Into::into).or(record.key).unwrap_or_default())?;
            out.write_all(separator.as_bytes())?;
        }
        out.write_all(&value.map(Into::into).or(record.value).unwrap_or_default())?;
    }
    out.write_all(b"\n")
}

/// Notices a closed pipe without writing to it, so that `| head` ends on a quiet topic too.
fn check_reader() -> io::Result<()> {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    match poll(&mut watched, PollTimeout::ZERO) {
        Ok(1) => Err(io::ErrorKind::BrokenPipe.into()),
        _ => Ok(()),
    }
}
