//! `penstock profile fetch`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use penstock_bench::fetch_profile::{self, Plan, cliff};
use penstock_client::units::{parse_size, show_size};

use crate::bench::values::{self, Rate};
use crate::numbers::seconds;
use crate::output::{Output, columns, print_stderr};
use crate::report_file;

#[derive(clap::Args)]
pub struct Args {
    /// Where the broker makes its temporary directory [default: $TMPDIR, /tmp, or /var/tmp if /tmp is tmpfs]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// How large a backlog to write
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// The length of each of the two tail measurements. Each of the six reads takes a quarter of
    /// this
    #[arg(long, value_name = "TIME", default_value = "8s", value_parser = seconds)]
    duration: Duration,
    /// Records of 1 KiB a second at the tail, as 20k, or bytes, as 20MiB/s
    #[arg(long, default_value = "20k", value_parser = parse_rate)]
    rate: u64,
    /// Measure a consumer that catches up, at lags from inside memory to far past it, with and without
    /// backfill protection
    #[arg(long, conflicts_with_all = ["size", "duration"])]
    cliff: bool,
    /// With --cliff: limit the broker's memory, page cache included, by a cgroup [default: all of it]
    #[arg(long, value_name = "SIZE", requires = "cliff", value_parser = parse_size)]
    memory: Option<u64>,
    /// With --cliff: the lags [default: seven, from a quarter of the memory to four times it]
    #[arg(long, value_name = "SIZE,...", requires = "cliff", value_delimiter = ',', value_parser = parse_size)]
    lags: Vec<u64>,
    /// Also write one self-contained page of charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

fn parse_rate(text: &str) -> Result<u64> {
    match values::rate(text) {
        Ok(Rate::Records(records)) => Ok(records),
        Ok(Rate::Bytes(bytes @ 1..)) => Ok(bytes.div_ceil(fetch_profile::RECORD_BYTES as u64)),
        _ => bail!("it must be above zero: records, as 20k, or bytes, as 20MiB/s"),
    }
}

pub fn run(args: Args) -> Result<()> {
    args.report.as_deref().map(report_file::check).transpose()?;
    penstock_host::catch_interrupts()?;
    let dir = args.data_dir.unwrap_or_else(penstock_bench::default_data_dir);
    let step = &mut |step: &str| print_stderr(&format!("{step}..."));
    let (mut parts, notes, json, page);
    if args.cliff {
        let plan = cliff::Plan { dir, memory_bytes: args.memory, lags: args.lags, rate: args.rate };
        let cliff = cliff::profile(&plan, step)?;
        parts = vec![
            format!(
                "A reader catches up with {} of memory, 1 MiB at a time.",
                show_size(cliff.memory_bytes)
            ),
            columns(&cliff::table(&cliff)),
        ];
        (json, page, notes) = (serde_json::to_value(&cliff)?, cliff::page(&cliff), cliff.notes);
    } else {
        let plan = Plan { dir, size_bytes: args.size, duration: args.duration, rate: args.rate };
        let profile = fetch_profile::profile(&plan, step)?;
        parts = vec![
            format!("A backlog of {}, read 1 MiB at a time.", show_size(profile.size_bytes)),
            columns(&fetch_profile::read_table(&profile)),
            columns(&fetch_profile::tail_table(&profile)),
        ];
        (json, page, notes) =
            (serde_json::to_value(&profile)?, fetch_profile::page(&profile), profile.notes);
    }
    parts.extend(notes.iter().map(|note| format!("Note: {note}")));
    let written = args.report.map_or(Ok(()), |path| report_file::write(&path, &page));
    args.output.show(&parts.join("\n\n"), &json).and(written)?;
    penstock_host::check_interrupt()
}
