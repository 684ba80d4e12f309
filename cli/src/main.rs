//! The `penstock` binary: arguments and output, one file per command.

mod acl;
mod bench;
mod client_metrics;
mod cluster;
mod command_config;

mod config_changes;
mod confirmation;
mod consume;
mod decoding;
mod doctor;
mod drill;
mod group;
mod host;
mod link;
mod local;
mod manuals;
mod numbers;
mod output;
mod produce;
mod profile;
mod quota;
mod ready;
mod reassignments;
mod record_json;
mod remote;
mod report_file;
mod settings;
mod start;
mod storage;
mod topic;
mod tune;
mod txn;
mod user;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use penstock_server::LogWriter;

/// A Kafka-compatible broker.
#[derive(Parser)]
#[command(name = "penstock", version)]
enum Command {
    /// Run a node, or a local cluster
    Start(start::Args),
    /// Exit with status 1 unless a node is serving and in sync
    Ready(ready::Args),
    /// Create, list, describe, alter, trim and delete topics
    Topic(topic::Args),
    /// Write each line of standard input to a topic
    Produce(produce::Args),
    /// Print a topic's records, one to a line
    Consume(consume::Args),
    /// List, describe, reset and delete consumer groups, and change their settings
    Group(group::Args),
    /// List, describe and abort transactions
    Txn(txn::Args),
    /// Check a cluster's health, change its dynamic configuration, rebalance it, or decommission a
    /// broker
    Cluster(cluster::Args),
    /// Copy topics from another cluster at the same offsets, and take over from it
    Link(link::Args),
    /// List users, set their passwords, and delete them
    User(user::Args),
    /// List, add and remove ACLs
    Acl(acl::Args),
    /// List, set and remove quotas for users, client ids and IP addresses
    Quota(quota::Args),
    /// List, set and delete the subscriptions that make clients push their metrics
    ClientMetrics(client_metrics::Args),
    /// Print a completion script for a shell
    #[command(after_help = "For bash, add to ~/.bashrc: source <(penstock completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    Manuals {
        /// The directory to write the pages to, such as /usr/local/share/man/man1
        dir: std::path::PathBuf,
    },
    /// Measure throughput, latency and cost, of a broker started for it or of any Kafka cluster
    Bench(Box<bench::Args>),
    /// Inject a fault into a local cluster while writing to it, and count the damage
    Drill(drill::Args),
    /// Check this host, and with -b a cluster, for settings that cost speed or safety
    Doctor(doctor::Args),
    /// Show, make, undo or write as files the changes to kernel settings that doctor asks for
    Tune(tune::Args),
    /// Measure the disk and the page cache
    #[command(subcommand)]
    Profile(profile::Command),
    /// Prepare and inspect data directories
    #[command(subcommand)]
    Storage(storage::Command),
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    // After a hangup the terminal is gone, and reporting a failed write to it would panic.
    let log = tracing_subscriber::fmt().log_internal_errors(false);
    log.with_writer(|| LogWriter).with_target(false).init();
    let outcome = match command {
        Command::Start(args) => start::run(args),
        Command::Ready(args) => ready::run(args),
        Command::Topic(args) => topic::run(args),
        Command::Produce(args) => produce::run(args),
        Command::Consume(args) => consume::run(args),
        Command::Group(args) => group::run(args),
        Command::Txn(args) => txn::run(args),
        Command::Cluster(args) => cluster::run(args),
        Command::Link(args) => link::run(args),
        Command::User(args) => user::run(args),
        Command::Acl(args) => acl::run(args),
        Command::Quota(args) => quota::run(args),
        Command::ClientMetrics(args) => client_metrics::run(args),
        Command::Completions { shell } => manuals::print_completions(shell),
        Command::Manuals { dir } => manuals::write_manuals(&dir),
        Command::Bench(args) => bench::run(*args),
        Command::Drill(args) => drill::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Profile(command) => profile::run(command),
        Command::Storage(command) => storage::run(command),
    };
    if let Err(error) = &outcome {
        let _ = LogWriter.write_all(format!("error: {error:#}\n").as_bytes());
    }
    let _ = LogWriter.flush();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A generator seeded by the system, since ids must differ between machines that boot identically.
fn system_rng() -> fastrand::Rng {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    fastrand::Rng::with_seed(high ^ low)
}
