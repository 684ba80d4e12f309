//! `penstock bench`: measures a broker, and compares or merges the results.

mod flags;
mod outputs;
mod progress;
mod setups;
pub mod values;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use penstock_bench::results::{self, Run, Set};
use penstock_bench::{Plan, Series};

use crate::command_config::CommandConfig;
use crate::numbers;
use flags::Flags;
use outputs::Outputs;
use progress::Bar;
use values::Sweep;

const SERIES: &str = "Series";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten, next_help_heading = "Cluster")]
    command_config: CommandConfig,
    /// An OpenMessaging Benchmark workload file. Flags on the command line override it
    #[arg(help_heading = "Load", long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// An OpenMessaging Benchmark Kafka driver file. Its brokers are used unless --nodes is given
    #[arg(help_heading = "Load", long, value_name = "FILE")]
    driver: Option<PathBuf>,
    /// Search for the highest rate whose latency stays within --p99
    #[arg(help_heading = SERIES, long, requires = "p99", conflicts_with_all = ["rate", "backlog"])]
    find_max: bool,
    /// The bound on produce and end-to-end latency, as 10ms
    #[arg(help_heading = SERIES, long, value_name = "TIME", requires = "find_max")]
    #[arg(value_parser = numbers::millis)]
    p99: Option<Duration>,
    /// Run once for each value of a flag, as batch-size=16KiB,128KiB
    #[arg(help_heading = SERIES, long, value_name = "FLAG=A,B,C", value_parser = values::sweep)]
    sweep: Option<Sweep>,
    /// Also run another set-up, in alternation: a cluster's HOST:PORT, or flags that differ, as
    /// '--nodes 3'. May be repeated
    #[arg(help_heading = SERIES, long, value_name = "HOST:PORT|'FLAGS'", allow_hyphen_values = true)]
    against: Vec<String>,
    /// Repeat everything, so that `compare` knows how runs vary
    #[arg(help_heading = SERIES, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = numbers::count_in(1..=1000u16))]
    runs: u16,
    /// Begin the warm-up at this time, together with other generators
    #[arg(help_heading = SERIES, long, value_name = "TIME", value_parser = values::future_time)]
    #[arg(conflicts_with_all = ["find_max", "sweep", "runs", "against"])]
    start_at: Option<SystemTime>,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Set results or sweeps side by side with their spread, and tell differences from noise
    Compare {
        /// Result files from --json. The others are compared with the first
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        outputs: Outputs,
    },
    /// Add up generators that ran together, or show one saved run again
    Merge {
        /// Result files from --json
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        outputs: Outputs,
    },
}

pub fn run(args: Args) -> Result<()> {
    match &args.command {
        None => measure(&args),
        Some(Command::Compare { files, outputs }) => {
            outputs.check()?;
            let is_named = |runs: &[Run]| files.len() == 1 && runs[0].setup.is_some();
            let split = |(name, runs): (String, Vec<Run>)| {
                Set::split(Some(&*name).filter(|_| !is_named(&runs)), &runs)
            };
            outputs.compare(&read(files)?.into_iter().flat_map(split).collect::<Vec<_>>())
        }
        Some(Command::Merge { files, outputs }) => {
            let single = |(name, mut runs): (String, Vec<Run>)| {
                let count = runs.len();
                ensure!(count == 1, "{name} holds {count} runs, and not one generator's");
                Ok((name, runs.remove(0)))
            };
            let runs = read(files)?.into_iter().map(single).collect::<Result<_>>()?;
            outputs.deliver(&[results::merge(runs)?])
        }
    }
}

fn read(files: &[PathBuf]) -> Result<Vec<(String, Vec<Run>)>> {
    files.iter().map(|file| Ok((file.display().to_string(), results::read_runs(file)?))).collect()
}

fn measure(args: &Args) -> Result<()> {
    args.outputs.check()?;
    let setups = setups::setups(args)?;
    let series = Series { setups, repeats: args.runs.into(), p99_bound: args.p99 };
    penstock_host::catch_interrupts()?;
    let mut run_one = |plan: &Plan, title| {
        let mut bar = Bar::new(title);
        penstock_bench::run(plan, &mut |progress| bar.show(progress))
    };
    let mut runs = Vec::new();
    let outcome = series.run(&mut run_one, &mut runs);
    if runs.is_empty() { outcome } else { args.outputs.deliver(&runs).and(outcome) }
}
