//! `penstock bench`: measures a broker, and compares or merges the results.

mod flags;
mod outputs;
mod progress;
pub mod values;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use penstock_bench::results::compare::compare;
use penstock_bench::results::summary::count;
use penstock_bench::results::{self, Run};
use penstock_bench::{Plan, Target, omb};
use penstock_core::metadata::Overrides;

use crate::command_config::{self, CommandConfig};
use crate::numbers;
use crate::output::{columns, print, print_stderr};
use flags::{Flags, Layers};
use outputs::Outputs;
use progress::Bar;
use values::Sweep;

const SERIES: &str = "Series";
/// A search makes up to eleven runs, so its runs are shorter by default.
const SEARCH_DEFAULTS: [(&str, &str); 2] = [("duration", "5s"), ("warmup", "1s")];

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
    /// Repeat everything, so that `compare` knows how runs vary
    #[arg(help_heading = SERIES, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = numbers::count_in(1..=1000u16))]
    runs: u16,
    /// Begin the warm-up at this time, together with other generators
    #[arg(help_heading = SERIES, long, value_name = "TIME", value_parser = values::future_time)]
    #[arg(conflicts_with_all = ["find_max", "sweep", "runs"])]
    start_at: Option<SystemTime>,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Set results side by side with their spread, and tell differences from noise
    Compare {
        /// Result files from --json. The others are compared with the first
        #[arg(required = true, num_args = 2.., value_name = "FILE")]
        files: Vec<PathBuf>,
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
        Some(Command::Compare { files }) => {
            let (table, remarks) = compare(&read(files)?)?;
            print(&format!("{}\n\n{}", columns(&table), remarks.join("\n")))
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
    let driver = args.driver.as_deref().map(omb::read_driver).transpose()?.unwrap_or_default();
    let mut plans = plans(args, &driver)?;
    secure(&mut plans, args, &driver.security)?;
    penstock_host::catch_interrupts()?;
    let total = plans.len() * usize::from(args.runs);
    let mut runs = Vec::new();
    // A sweep's values alternate, so that drift in the machine's speed favours none of them.
    for (plan, number) in plans.iter().cycle().zip(1..=total) {
        let title = if total == 1 { "Run".into() } else { format!("Run {number} of {total}") };
        let outcome = match args.p99 {
            None => run_one(plan, title),
            Some(bound) => penstock_bench::find_max(bound, |rate| {
                let mut plan = plan.clone();
                plan.settings.rate = rate;
                let schedule =
                    rate.map_or("without a limit".into(), |it| format!("at {}/s", count(it)));
                run_one(&plan, format!("{title} {schedule}"))
            }),
        };
        match outcome {
            Ok(run) => runs.push(run),
            Err(error) if runs.is_empty() => return Err(error),
            // The runs that finished are still reported.
            Err(error) => return args.outputs.deliver(&runs).and(Err(error)),
        }
    }
    args.outputs.deliver(&runs)
}

fn run_one(plan: &Plan, title: String) -> Result<Run> {
    let mut bar = Bar::new(title);
    penstock_bench::run(plan, &mut |progress| bar.show(progress))
}

/// One plan, or one for each value of the sweep. All plans are checked before the first one runs.
fn plans(args: &Args, driver: &omb::Translation) -> Result<Vec<Plan>> {
    let mut layers = Vec::new();
    if let Some(path) = &args.driver {
        layers.extend(layers_of(path, driver)?);
    }
    if let Some(path) = &args.workload {
        layers.extend(layers_of(path, &omb::read_workload(path)?)?);
    }
    for (name, value) in SEARCH_DEFAULTS.into_iter().filter(|_| args.find_max) {
        layers.insert(0, Flags::one(name, value)?);
    }
    layers.push(args.flags.clone());
    let Some(sweep) = &args.sweep else {
        return Ok(vec![Plan { start_at: args.start_at, ..Layers(layers).plan()? }]);
    };
    let plan = |value: &String| {
        let last = Flags::one(&sweep.flag, value)?;
        ensure!(!args.find_max || last.rate.is_none(), "--find-max chooses the rate");
        let is_remote = args.flags.bootstrap_server.is_some();
        ensure!(!is_remote || last.nodes.is_none(), "-b starts no nodes");
        Layers([&layers[..], &[last]].concat()).plan()
    };
    sweep.values.iter().map(plan).collect::<Result<_>>().context("--sweep")
}

/// Sets the TLS and SASL settings for running brokers, from `--command-config` or else from the
/// driver file.
fn secure(plans: &mut [Plan], args: &Args, of_driver: &Overrides) -> Result<()> {
    const OWN: &str = "brokers that the benchmark starts speak plaintext. -b names running ones";
    if plans.iter().any(|plan| matches!(plan.target, Target::Local { .. })) {
        ensure!(!args.command_config.is_from_flag(), "--command-config cannot be honoured: {OWN}");
        let protocol = of_driver.get("security.protocol").map_or("PLAINTEXT", String::as_str);
        ensure!(
            protocol.eq_ignore_ascii_case("PLAINTEXT"),
            "security.protocol={protocol} cannot be honoured: {OWN}"
        );
        return Ok(());
    }
    let config = &args.command_config;
    let is_drivers = !of_driver.is_empty() && !config.is_from_flag();
    let chosen = match args.driver.as_deref().filter(|_| is_drivers) {
        Some(path) => command_config::dialer_of(of_driver, path)?,
        None => config.dialer()?,
    };
    for plan in plans {
        if let Target::Running { dialer, .. } = &mut plan.target {
            *dialer = chosen.clone();
        }
    }
    Ok(())
}

fn layers_of(path: &Path, file: &omb::Translation) -> Result<Vec<Flags>> {
    file.warnings
        .iter()
        .for_each(|text| print_stderr(&format!("warning: {}: {text}", path.display())));
    let layer = |flag: &omb::Flag| {
        Flags::one(flag.name, &flag.value)
            .with_context(|| format!("{}: {}", path.display(), flag.key))
    };
    file.flags.iter().map(layer).collect()
}
