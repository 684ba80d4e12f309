//! Runs a range of seeds, and prints each failure and the totals.

use std::ops::Range;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use clap::Parser;
use penstock_simulator::{Totals, Workload};

/// Runs Penstock clusters through seeded faults, and checks what they promise.
#[derive(Parser)]
struct Arguments {
    /// One seed, or a range such as 0..1000
    #[arg(value_parser = parse_seeds)]
    seeds: Range<u64>,
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// Run transactions too, with requests that come late or twice
    #[arg(long)]
    transactions: bool,
    /// Remove a safety rule, to see that a check fails (needs --features sabotage)
    #[arg(long, value_name = "RULE")]
    remove: Option<Removal>,
    /// Print the faults, the responses to clients and the nodes' logs
    #[arg(long, conflicts_with = "threads")]
    trace: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Removal {
    EpochTruncation,
    IsrUnion,
    UncleanRestart,
    Verification,
    MarkerSerial,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, std::num::ParseIntError> {
    match text.split_once("..") {
        Some((first, end)) => Ok(first.parse()?..end.parse()?),
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1)),
    }
}

fn main() -> ExitCode {
    let Arguments { seeds, threads, transactions, remove, trace } = Arguments::parse();
    let workload = if transactions { Workload::Transactions } else { Workload::Plain };
    if remove.is_some() && !cfg!(feature = "sabotage") {
        eprintln!("error: --remove needs a build with --features sabotage");
        return ExitCode::from(2);
    }
    let (started, left) = (Instant::now(), Mutex::new(seeds.clone()));
    let next = || left.lock().expect("no thread panics").next();
    let results = Mutex::new((Totals::default(), Totals::default()));
    let work = || {
        #[cfg(feature = "sabotage")]
        penstock_core::sabotage::remove(remove.map(rule));
        while let Some(seed) = next() {
            let report = penstock_simulator::run(seed, workload, trace);
            let (totals, failures) = &mut *results.lock().expect("no thread panics");
            totals.merge(&report.totals);
            if let Some(failure) = report.failure {
                println!("seed {seed} fails {failure}");
                failures.add(failure.checker.name(), 1);
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));

    let (totals, failures) = results.into_inner().expect("no thread panics");
    let (count, seconds) = (seeds.count(), started.elapsed().as_secs_f64());
    let each_ms = seconds * 1000.0 * f64::from(threads) / count.max(1) as f64;
    println!("{totals}{count} seeds in {seconds:.1} s, {each_ms:.1} ms a seed on each thread");
    if failures == Totals::default() {
        println!("every seed passed");
        return ExitCode::SUCCESS;
    }
    print!("failures, by checker:\n{failures}");
    ExitCode::FAILURE
}

#[cfg(feature = "sabotage")]
fn rule(removal: Removal) -> penstock_core::sabotage::Rule {
    use penstock_core::sabotage::Rule;
    match removal {
        Removal::EpochTruncation => Rule::EpochTruncation,
        Removal::IsrUnion => Rule::IsrUnion,
        Removal::UncleanRestart => Rule::UncleanRestart,
        Removal::Verification => Rule::Verification,
        Removal::MarkerSerial => Rule::MarkerSerial,
    }
}
