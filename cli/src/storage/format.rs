//! `penstock storage format`: takes the flags of Kafka's `kafka-storage.sh format`.

use std::io::Write;
use std::path::PathBuf;

use penstock_config::Notice;
use penstock_storage::data_dirs::{self, FormatOptions, InitialVoters};
use penstock_storage::disk::RealDisk;

use crate::{settings, system_rng};

#[derive(clap::Args)]
pub struct Args {
    /// The node's server.properties
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// The cluster id, which is the same for every node; `penstock storage random-uuid` makes one
    #[arg(short = 't', long, value_name = "ID", allow_hyphen_values = true)]
    cluster_id: String,
    /// Skip directories that are already formatted
    #[arg(short = 'g', long)]
    ignore_formatted: bool,
    /// Make this node the only controller
    #[arg(short, long, group = "quorum")]
    standalone: bool,
    /// Name every controller, with the same list on each
    #[arg(short = 'I', long, group = "quorum", value_name = "ID@HOST:PORT:DIRECTORY_ID,...")]
    initial_controllers: Option<String>,
    /// Find the controllers through controller.quorum.bootstrap.servers
    #[arg(short = 'N', long, group = "quorum")]
    no_initial_controllers: bool,
    /// A SCRAM user for a new cluster to start with. Give every controller the same users
    #[arg(short = 'S', long, value_name = "SCRAM-SHA-256=[name=NAME,password=SECRET]")]
    add_scram: Vec<String>,
    /// Accepted for scripts written for Kafka; Penstock has one metadata format
    #[arg(short, long, value_name = "VERSION", value_parser = release)]
    release_version: Option<String>,
    /// Accepted for scripts written for Kafka; a new cluster starts at the newest levels
    #[arg(short, long, value_name = "NAME=LEVEL", value_parser = feature)]
    feature: Vec<String>,
    /// Set one setting, overriding the file and the environment
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = settings::key_and_value)]
    overrides: Vec<(String, String)>,
}

fn release(text: &str) -> Result<String, &'static str> {
    let numbers = text.replace("-IV", ".");
    let numbers: Result<Vec<u16>, _> = numbers.split('.').map(str::parse).collect();
    match numbers.as_deref() {
        Ok([major, _] | [major, _, _]) if *major >= 3 => Ok(text.into()),
        _ => Err("it must be a Kafka release from 3.0 on, such as 3.9 or 3.9-IV0"),
    }
}

fn feature(text: &str) -> Result<String, String> {
    const KAFKA_FEATURES: [&str; 7] = [
        "eligible.leader.replicas.version",
        "group.version",
        "kraft.version",
        "metadata.version",
        "share.version",
        "streams.version",
        "transaction.version",
    ];
    match text.split_once('=') {
        Some((name, level)) if KAFKA_FEATURES.contains(&name) && level.parse::<u16>().is_ok() => {
            Ok(text.into())
        }
        _ => Err(format!("it must be NAME=NUMBER, for one of {}", KAFKA_FEATURES.join(", "))),
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let loaded = settings::load(Some(&args.config), &args.overrides)?;
    // Warnings, such as a misspelt log.dirs, matter here. Notes can wait until the node starts.
    for notice in &loaded.notices {
        if let Notice::Warning(text) = notice {
            tracing::warn!("{text}");
        }
    }
    if let Some(release) = &args.release_version {
        tracing::info!("--release-version {release} has no effect: there is one metadata format");
    }
    for feature in &args.feature {
        tracing::info!(
            "--feature {feature} has no effect: a new cluster starts at the newest levels"
        );
    }
    let initial_voters = match args.initial_controllers {
        Some(list) => InitialVoters::Listed(list),
        None if args.standalone => InitialVoters::Standalone,
        None if args.no_initial_controllers => InitialVoters::None,
        None => InitialVoters::FromSettings,
    };
    let (cluster_id, ignore_formatted) = (args.cluster_id, args.ignore_formatted);
    let credentials = args.add_scram.iter().map(|text| super::add_scram::parse(text));
    let credentials = credentials.collect::<Result<Vec<_>, _>>()?;
    let has_credentials = !credentials.is_empty();
    let options = FormatOptions { cluster_id, ignore_formatted, initial_voters, credentials };
    let formatted = data_dirs::format(&RealDisk, &loaded.config, &options, &mut system_rng())?;
    if has_credentials
        && !(loaded.config.is_controller && formatted.contains(&loaded.config.metadata_log_dir))
    {
        tracing::warn!(
            "--add-scram has no effect here: it counts only when a controller's metadata directory is formatted"
        );
    }
    let mut out = std::io::stdout();
    if formatted.is_empty() {
        writeln!(out, "Every directory is already formatted.")?;
    }
    for path in formatted {
        writeln!(out, "Formatted {} for cluster {}.", path.display(), options.cluster_id)?;
    }
    Ok(())
}
