//! `penstock start`: runs a node, or with `--nodes` a local cluster.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::value_parser;
use penstock_config::{Incoming, NodeConfig};
use penstock_server::HttpAddresses;
use penstock_storage::data_dirs::{self, DataDirError, DataDirs};
use penstock_storage::disk::RealDisk;

use crate::{local, settings, system_rng};

#[derive(clap::Args)]
#[command(after_help = "KAFKA_* variables override the file: KAFKA_LOG_DIRS sets log.dirs.\n\
                        With CLUSTER_ID set, empty data directories are formatted first.")]
pub struct Args {
    /// Kafka's server.properties. Without it: one node on localhost:9092, data in ./penstock-data
    file: Option<PathBuf>,
    /// Set one setting, overriding the file and the environment
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = settings::key_and_value)]
    overrides: Vec<(String, String)>,
    /// Run a cluster of N nodes on this machine, with data in ./penstock-data/node-1 and so on
    #[arg(long, value_name = "N", conflicts_with = "file")]
    #[arg(value_parser = crate::numbers::count_in(1..=100u16))]
    nodes: Option<u16>,
    /// With --nodes: the first port, in place of 9092. Nodes, then controllers, count up from it
    #[arg(long, requires = "nodes", conflicts_with = "file")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(nodes) = args.nodes {
        return local::run(nodes, args.port.unwrap_or(local::DEFAULT_PORT), &args.overrides);
    }
    let (config, dirs) = prepare(&args)?;
    let announce = |cpus: &[Option<usize>], console| {
        if config.is_broker {
            // Testcontainers waits for Kafka's words.
            tracing::info!(
                "Transitioning from RECOVERY to RUNNING: node {} serves clients",
                config.node_id
            );
        }
        let text = banner(&config, &dirs, cpus, console);
        // Neither a closed nor a full standard output may stop the node.
        let _ =
            std::thread::Builder::new().spawn(move || std::io::stdout().write_all(text.as_bytes()));
    };
    penstock_server::run(config.clone(), &dirs, system_rng().u64(..), announce)
}

fn banner(
    config: &NodeConfig,
    dirs: &DataDirs,
    cpus: &[Option<usize>],
    console: HttpAddresses,
) -> String {
    let (version, node) = (env!("CARGO_PKG_VERSION"), config.node_id);
    let mut text =
        format!("Penstock {version} is ready: node {node} of cluster {}\n", dirs.cluster_id);
    let mut row = |label: &str, value: String| text += &format!("  {label:<9}{value}\n");
    for listener in &config.listeners {
        row("Address", format!("{} ({})", listener.advertised, listener.name));
    }
    let reachable = |address: SocketAddr, host: &str| match address.ip().is_unspecified() {
        true => format!("{host}:{}", address.port()),
        false => address.to_string(),
    };
    if let Some((address, (_, listener))) = console.https.zip(config.https_listener.as_ref()) {
        let host = &config.listeners[*listener].advertised.host;
        row("Console", format!("https://{}", reachable(address, host)));
    }
    if let Some(address) = console.http.map(|address| reachable(address, "localhost")) {
        match config.security.has_console {
            true => row("Console", format!("http://{address}")),
            false => row("Metrics", format!("http://{address}/metrics")),
        }
    }
    if let Some(listener) = config.listeners.iter().find(|listener| !listener.is_controller) {
        let numbers = Vec::from_iter(cpus.iter().flatten().map(usize::to_string)).join(", ");
        let place = if numbers.is_empty() {
            "not pinned, under a CPU quota".into()
        } else {
            format!("CPU {numbers}")
        };
        row("Shards", format!("{} ({place})", cpus.len()));
        row(
            "Data",
            Vec::from_iter(config.log_dirs.iter().map(|dir| dir.to_string_lossy())).join(", "),
        );
        let kcat = format!("kcat -b {} -t greetings", listener.advertised);
        if listener.security == Incoming::default() {
            row("Try", format!("echo hello | {kcat} -P && {kcat} -C -e"));
        }
    }
    text
}

/// Loads the settings and locks the data directories.
fn prepare(args: &Args) -> Result<(NodeConfig, DataDirs)> {
    let loaded = settings::load(args.file.as_deref(), &args.overrides)?;
    settings::log(&loaded.notices);
    let cluster_id = settings::cluster_id();
    let dirs = data_dirs::open(&RealDisk, &loaded.config, cluster_id.as_deref(), &mut system_rng());
    if let Err(DataDirError::NotEmpty { path, .. }) = &dirs
        && let Some(nodes) = local::nodes_in(path)
    {
        bail!(
            "{} holds a local cluster's data. Run `penstock start --nodes {nodes}` to use it. For \
             a single node, remove it or set log.dirs to another directory",
            path.display()
        );
    }
    let dirs = dirs?;
    for path in &dirs.formatted {
        tracing::info!("formatted {} for cluster {}", path.display(), dirs.cluster_id);
    }
    Ok((loaded.config, dirs))
}
