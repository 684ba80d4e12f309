//! `penstock produce`: each line of standard input becomes a record.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::builder::NonEmptyStringValueParser;
use penstock_admin::records::{Producer, Record};
use penstock_admin::units::{counted, show_size};

use crate::output::remark;
use crate::record_json::Line;
use crate::remote::Remote;
use crate::settings::key_and_value;

const READ_BYTES: usize = 1 << 20;
/// Kafka's default limit on a whole request.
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
    #[command(flatten)]
    remote: Remote,
}

pub fn separator() -> impl clap::builder::TypedValueParser<Value = String> {
    use clap::builder::TypedValueParser;
    NonEmptyStringValueParser::new().map(|text| text.replace("\\t", "\t"))
}

pub fn run(args: Args) -> Result<()> {
    let mut producer = Producer::new(args.remote.connect()?, &args.topic, args.partition)?;
    if io::stdin().is_terminal() {
        remark(&format!("Each line goes to {}. Ctrl-D ends.", args.topic));
    }
    pump(&args, &mut producer).with_context(|| {
        format!("stopped with {} acknowledged", counted(producer.acknowledged() as usize, "record"))
    })
}

fn pump(args: &Args, producer: &mut Producer) -> Result<()> {
    let mut input = BufReader::with_capacity(READ_BYTES, io::stdin().lock());
    for number in 1u64.. {
        // The next read may wait, and no record should wait with it.
        if !input.buffer().contains(&b'\n') {
            producer.flush()?;
        }
        match next_record(args, &mut input) {
            Ok(Some(record)) => producer.push(record),
            Ok(None) => break,
            Err(error) => {
                producer.flush()?;
                return Err(error.context(format!("line {number}")));
            }
        }
    }
    Ok(producer.flush()?)
}

fn next_record(args: &Args, input: &mut impl BufRead) -> Result<Option<Record>> {
    let mut line = Vec::new();
    let size = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
    ensure!(size < MAX_LINE_BYTES, "it is longer than {}", show_size(MAX_LINE_BYTES));
    if size == 0 {
        return Ok(None);
    }
    line.pop_if(|last| *last == b'\n');
    let (line, timestamp_ms) = (Bytes::from(line), jiff::Timestamp::now().as_millisecond());
    let mut record = if args.json {
        serde_json::from_slice::<Line>(&line)?.into_record(timestamp_ms)?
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
    Ok(Some(record))
}
