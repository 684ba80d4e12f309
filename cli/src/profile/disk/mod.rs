//! `penstock profile disk`.

mod conclusions;
mod json;
mod page;
mod rows;
mod text;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use penstock_client::units::parse_size;
use penstock_tuning::disk::{self, Plan, Profile};

use crate::numbers::{count_in, seconds};
use crate::output::{Output, print_stderr};
use crate::report_file;

#[derive(clap::Args)]
pub struct Args {
    /// A directory on the disk. Nothing is left in it
    dir: PathBuf,
    /// The most space to use, up to half of what is free
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// The most time for each measurement. There are 11, and 5 more for each queue depth
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = seconds)]
    duration: Duration,
    /// The numbers of requests to keep in flight through io_uring, separated by commas
    #[arg(long, value_name = "N", default_value = "1,4,16,64,256", value_delimiter = ',')]
    #[arg(value_parser = count_in(1..=1024u32))]
    queue_depth: Vec<u32>,
    /// Run each measurement in fio too, in alternation, and compare the throughputs
    #[arg(long)]
    fio: bool,
    /// Also write one self-contained page of charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let Args { dir, size, duration, queue_depth: mut queue_depths, fio, report, output } = args;
    report.as_deref().map(report_file::check).transpose()?;
    penstock_host::catch_interrupts()?;
    queue_depths.sort_unstable();
    queue_depths.dedup();
    let plan = Plan { size_bytes: size, time: duration, queue_depths, with_fio: fio };
    let mut profile = measure(&dir, &plan)?;
    profile.outcomes.sort_by_key(|(job, _)| (job.access as u8, job.pattern as u8, job.mode as u8));
    let write = |path: PathBuf| report_file::write(&path, &page::page(&dir, &plan, &profile));
    let written = report.map_or(Ok(()), write);
    output.show(&text::text(&dir, &plan, &profile), &json::json(&dir, &profile)).and(written)?;
    profile.error.map_or(Ok(()), Err)
}

/// Runs the profile with a progress bar on a terminal, and elsewhere a line for each measurement.
fn measure(dir: &Path, plan: &Plan) -> Result<Profile> {
    let total = plan.jobs().len() as u64;
    let style = ProgressStyle::with_template("Measuring {pos}/{len}: {msg}")?;
    let bar = ProgressBar::new(total).with_style(style);
    let profile = disk::profile(dir, plan, |job| {
        bar.set_message(job.to_string());
        bar.inc(1);
        // The bar limits its rate of drawing, and would otherwise name an earlier job.
        bar.force_draw();
        if bar.is_hidden() {
            print_stderr(&format!("Measuring {}/{total}: {job}", bar.position()));
        }
    });
    bar.finish_and_clear();
    profile
}
