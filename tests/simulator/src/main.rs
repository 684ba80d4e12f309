//! Runs a range of seeds, and prints each failure and the totals.

use std::ops::Range;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use penstock_core::sabotage::Rule;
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
    /// Run steady traffic while one part at a time is sick, and check that the rest goes on
    #[arg(long, conflicts_with = "transactions")]
    liveness: bool,
    /// Move replicas between log directories, throttle reassignments and cordon brokers too
    #[arg(long, conflicts_with_all = ["transactions", "liveness"])]
    moves: bool,
    /// Consume with a share group too
    #[arg(long, conflicts_with_all = ["transactions", "liveness", "moves"])]
    shares: bool,
    /// Keep the topic in tiered storage, in a bucket that is slow and fails
    #[arg(long, conflicts_with_all = ["transactions", "liveness", "moves", "shares"])]
    tiered: bool,
    /// Copy a topic from a source that fails, and promote and reverse that link
    #[arg(long, conflicts_with_all = ["transactions", "liveness", "moves", "shares", "tiered"])]
    links: bool,
    /// Remove a rule, to see that a check fails (needs --features sabotage)
    #[arg(long, value_name = "RULE", value_parser = rule_parser())]
    remove: Option<Rule>,
    /// Print the faults, the responses to clients and the nodes' logs
    #[arg(long, conflicts_with = "threads")]
    trace: bool,
}

const RULES: &[(&str, Rule)] = &[
    ("epoch-truncation", Rule::EpochTruncation),
    ("isr-union", Rule::IsrUnion),
    ("unclean-restart", Rule::UncleanRestart),
    ("verification", Rule::Verification),
    ("marker-serial", Rule::MarkerSerial),
    ("recorded-gaps", Rule::RecordedGaps),
    ("gap-check", Rule::GapCheck),
    ("fresh-assignment", Rule::FreshAssignment),
    ("recorded-deletion", Rule::RecordedDeletion),
    ("own-trash-only", Rule::OwnTrashOnly),
    ("raft-recovery-point", Rule::RaftRecoveryPoint),
    ("rewritten-tail", Rule::RewrittenTail),
    ("sync-exclusion", Rule::SyncExclusion),
    ("verified-reads", Rule::VerifiedReads),
    ("brokers-min-isr", Rule::BrokersMinIsr),
    ("late-requests", Rule::LateRequests),
    ("epoch-bump", Rule::EpochBump),
    ("implicit-add", Rule::ImplicitAdd),
    ("deferred-reads", Rule::DeferredReads),
    ("io-timeout", Rule::IoTimeout),
    ("kept-coordinator", Rule::KeptCoordinator),
    ("idle-producer", Rule::IdleProducer),
    ("recopied-segments", Rule::RecopiedSegments),
    ("stored-share-state", Rule::StoredShareState),
    ("state-epoch", Rule::StateEpoch),
    ("stored-in-flight", Rule::StoredInFlight),
    ("upload-first", Rule::UploadFirst),
    ("sweep-serial", Rule::SweepSerial),
    ("link-overlap", Rule::LinkOverlap),
    ("promotion-aborts", Rule::PromotionAborts),
    ("reversal-truncation", Rule::ReversalTruncation),
    ("ordered-moves", Rule::OrderedMoves),
];

fn rule_parser() -> impl TypedValueParser<Value = Rule> {
    let find = |name: String| RULES.iter().find(|rule| rule.0 == name).expect("it was checked").1;
    PossibleValuesParser::new(RULES.iter().map(|rule| rule.0)).map(find)
}

fn parse_seeds(text: &str) -> Result<Range<u64>, std::num::ParseIntError> {
    match text.split_once("..") {
        Some((first, end)) => Ok(first.parse()?..end.parse()?),
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1)),
    }
}

fn main() -> ExitCode {
    let Arguments {
        seeds,
        threads,
        transactions,
        liveness,
        moves,
        shares,
        tiered,
        links,
        remove,
        trace,
    } = Arguments::parse();
    let workload = match (transactions, liveness) {
        _ if links => Workload::Links,
        _ if moves => Workload::Moves,
        _ if tiered => Workload::Tiered,
        _ if shares => Workload::Shares,
        (true, _) => Workload::Transactions,
        (_, true) => Workload::Liveness,
        _ => Workload::Plain,
    };
    if remove.is_some() && !cfg!(feature = "sabotage") {
        eprintln!("error: --remove needs a build with --features sabotage");
        return ExitCode::from(2);
    }
    let (started, left) = (Instant::now(), Mutex::new(seeds.clone()));
    let next = || left.lock().expect("no thread panics").next();
    let results = Mutex::new((Totals::default(), Totals::default()));
    let work = || {
        #[cfg(feature = "sabotage")]
        penstock_core::sabotage::remove(remove);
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
