//! `penstock produce`: each line of standard input becomes a record.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::builder::{NonEmptyStringValueParser, TypedValueParser};
use penstock_client::records::{Producer, Record};
use penstock_client::units::{counted, show_size};

use crate::output::print_stderr;
use crate::record_json::Line;
use crate::remote::Remote;
use crate::settings::key_and_value;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const READ_BYTES: usize = 1 << 20;
/// The longest line is Kafka's default limit on a whole request.
const MAX_LINE_BYTES: u64 = 100 << 20;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Give every record this key
    #[arg(short, long, conflicts_with_all = ["key_separator", "json"])]
    key: Option<String>,
    /// Split each line into key and value where this first occurs. \t is a tab
    #[arg(short = 'K', long, value_name = "TEXT", conflicts_with = "json")]
    #[arg(value_parser = separator())]
    key_separator: Option<String>,
    /// Add a header to every record. May be repeated
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = key_and_value)]
    header: Vec<(String, String)>,
    /// Write to this partition alone
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,
    /// Read each line as JSON, in the form that `consume --json` prints
    #[arg(long)]
    json: bool,
    /// With --json: place each record by its key, and not in the partition that its line names
    #[arg(long, requires = "json", conflicts_with = "partition")]
    repartition: bool,
    #[command(flatten)]
    remote: Remote,
}

pub fn separator() -> impl TypedValueParser<Value = String> {
    NonEmptyStringValueParser::new().map(|text| text.replace("\\t", "\t"))
}

pub fn run(args: Args) -> Result<()> {
    let mut producer = Producer::new(args.remote.connect()?, &args.topic, args.partition)?;
    if io::stdin().is_terminal() {
        print_stderr(&format!("Each line goes to {}. Ctrl-D ends.", args.topic));
    }
    produce_lines(&args, &mut producer).with_context(|| {
        format!("stopped with {} acknowledged", counted(producer.acknowledged() as usize, "record"))
    })
}

fn produce_lines(args: &Args, producer: &mut Producer) -> Result<()> {
    let mut input = BufReader::with_capacity(READ_BYTES, io::stdin().lock());
    for number in 1u64.. {
        // The next read may block, so the buffered records are sent first.
        if !input.buffer().contains(&b'\n') {
            producer.flush()?;
        }
        let taken = match next_line(&mut input, number == 1) {
            Ok(Some(line)) => push(args, line, producer),
            Ok(None) => break,
            Err(error) => Err(error),
        };
        if let Err(error) = taken {
            producer.flush()?;
            return Err(error.context(format!("line {number}")));
        }
    }
    Ok(producer.flush()?)
}

/// Reads a line without its LF or CRLF, and without the byte order mark that a file may begin with.
fn next_line(input: &mut impl BufRead, is_first: bool) -> Result<Option<Bytes>> {
    let mut line = Vec::new();
    let size = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
    ensure!(size < MAX_LINE_BYTES, "it is longer than {}", show_size(MAX_LINE_BYTES));
    if size == 0 {
        return Ok(None);
    }
    if line.pop_if(|last| *last == b'\n').is_some() {
        line.pop_if(|last| *last == b'\r');
    }
    let start =
        if is_first && line.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    Ok(Some(Bytes::from(line).slice(start..)))
}

fn push(args: &Args, line: Bytes, producer: &mut Producer) -> Result<()> {
    if args.json && line.trim_ascii().is_empty() {
        return Ok(());
    }
    let (timestamp_ms, mut partition) = (jiff::Timestamp::now().as_millisecond(), None);
    let mut record = if args.json {
        let line = serde_json::from_slice::<Line>(&line)?;
        partition = line.partition.filter(|_| args.partition.is_none() && !args.repartition);
        line.into_record(timestamp_ms)?
    } else if let Some(separator) = &args.key_separator {
        let at = line.windows(separator.len()).position(|text| text == separator.as_bytes());
        let at = at.with_context(|| format!("it has no {separator:?} to end its key"))?;
        let (key, value) = (Some(line.slice(..at)), Some(line.slice(at + separator.len()..)));
        Record { timestamp_ms, key, value, headers: Vec::new() }
    } else {
        let key = args.key.clone().map(Bytes::from);
        Record { timestamp_ms, key, value: Some(line), headers: Vec::new() }
    };
    let headers =
        args.header.iter().cloned().map(|(name, value)| (name.into(), Some(value.into())));
    record.headers.extend(headers);
    let Some(partition) = partition else {
        producer.push(record);
        return Ok(());
    };
    let topic = &args.topic;
    producer.push_to(partition, record).with_context(|| {
        format!("{topic} has no partition {partition}. --repartition places records by their keys")
    })
}
