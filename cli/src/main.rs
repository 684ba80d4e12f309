//! The `penstock` binary: arguments and output, one file per command.

mod local;
mod settings;
mod start;
mod storage;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// A Kafka-compatible broker.
#[derive(Parser)]
#[command(name = "penstock", version)]
enum Command {
    /// Run a node, or a local cluster
    Start(start::Args),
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
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let outcome = match command {
        Command::Start(args) => start::run(args),
        Command::Storage(command) => storage::run(command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Seeded by the system, since ids must differ between machines that boot alike.
fn system_rng() -> fastrand::Rng {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    fastrand::Rng::with_seed(high ^ low)
}
