//! `penstock storage recover-quorum`: makes a stopped controller the only voter.

use std::net::{TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use penstock_config::NodeConfig;
use penstock_controller::Survivor;
use penstock_core::metadata::{FeatureLevel, Image, Member};
use penstock_core::{Endpoint, NodeId};
use penstock_storage::data_dirs;
use penstock_storage::disk::RealDisk;
use penstock_storage::raft_log::RaftLog;
use serde_json::json;

use crate::confirmation::PlanFlags;
use crate::output::{Output, commas, labelled};
use crate::{settings, system_rng};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The surviving controller's server.properties
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Set one setting, overriding the file and the environment
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = settings::key_and_value)]
    overrides: Vec<(String, String)>,
    /// Go ahead although another voter's address accepts connections, as a proxy's does
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    plan_flags: PlanFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let config = settings::load(Some(&args.config), &args.overrides)?.config;
    let (node, mut rng) = (config.node_id, system_rng());
    ensure!(
        config.is_controller,
        "node {node} has no metadata log, since its process.roles lacks controller. Recover on a \
         controller"
    );
    // The locks keep the node from running until the log is rewritten.
    let dirs = data_dirs::open(&RealDisk, &config, None, &mut rng)?;
    let (mut log, stored) = RaftLog::open(Arc::new(RealDisk), &config.metadata_log_dir)?;
    let survivor = Survivor::read(stored).map_err(|why| anyhow!(why))?;
    let image = survivor.image.clone();
    let voters = Vec::from_iter(image.quorum.iter().filter(|member| member.votes));
    if !(args.force || args.plan_flags.dry_run) {
        check_others_are_stopped(&config, &voters)?;
    }
    let endpoint = own_endpoint(&config, &image)?;
    let ids = Vec::from_iter(voters.iter().map(|voter| voter.raft_id.node()));
    let plan = describe(&survivor, &dirs.cluster_id, &ids);
    let mut json = json!({
        "node_id": node, "cluster_id": dirs.cluster_id, "last_term": survivor.last_term,
        "last_index": image.index, "voters": ids, "brokers": Vec::from_iter(image.brokers.keys()),
        "topics": Vec::from_iter(image.names.keys().map(|name| &**name)),
        "dry_run": args.plan_flags.dry_run,
    });
    let question = format!("Make node {node}, at {endpoint}, the only voter?");
    let mut done = String::new();
    if args.plan_flags.approve(args.output, &plan, Some(&question))? {
        let copy = log.keep_copy(&format!("before-recovery-{}", image.recoveries.len() + 1))?;
        let (now, address) = (Timestamp::now().as_millisecond(), endpoint.to_string());
        log.write(&survivor.recover((node, endpoint), now, &mut rng))?;
        log.sync_recovery_point()?;
        json["former_log"] = copy.to_string_lossy().into();
        done = format!(
            "Node {node} is now the only voter, and its former log is kept in {}.\nStart it. Then \
             start every other node, with {address} among its controllers' addresses: a former \
             voter without its metadata log, and a lost node with empty directories.",
            copy.display()
        );
    }
    args.output.show(args.plan_flags.closing(&done), &json)
}

fn listed(config: &NodeConfig, node: NodeId) -> Option<&Endpoint> {
    config.voters.iter().find(|voter| voter.0 == node).map(|voter| &voter.1)
}

/// The address that the other nodes are to dial, which may have changed since the log recorded it.
fn own_endpoint(config: &NodeConfig, image: &Image) -> Result<Endpoint> {
    let listener = config.listeners.iter().find(|listener| listener.is_controller);
    let logged = image.quorum.iter().find(|member| member.raft_id.node() == config.node_id);
    let endpoint = listed(config, config.node_id).or(listener.map(|it| &it.advertised));
    let endpoint = endpoint.or(logged.map(|member| &member.endpoint));
    endpoint.cloned().context("this node has no controller listener")
}

/// A recovery stops every controller that has the former log, so it must not meet a healthy quorum.
fn check_others_are_stopped(config: &NodeConfig, voters: &[&Member]) -> Result<()> {
    for voter in voters.iter().filter(|voter| voter.raft_id.node() != config.node_id) {
        let node = voter.raft_id.node();
        let endpoint = listed(config, node).unwrap_or(&voter.endpoint);
        let mut addresses =
            (&*endpoint.host, endpoint.port).to_socket_addrs().into_iter().flatten();
        if addresses.any(|address| TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_ok()) {
            bail!(
                "voter {node} is running, at {endpoint}. If a majority of the voters still has \
                 its logs, start those nodes, and no recovery is needed. Otherwise stop every \
                 controller, and recover the one whose last entry --dry-run shows to be the latest"
            );
        }
    }
    Ok(())
}

fn describe(survivor: &Survivor, cluster_id: &str, voters: &[NodeId]) -> String {
    let image = &survivor.image;
    let partitions: usize = image.topics.values().map(|topic| topic.partitions.len()).sum();
    let holdings = labelled([
        ("Cluster", cluster_id.into()),
        ("Last entry", format!("term {}, index {}", survivor.last_term, image.index)),
        ("Voters", commas(voters)),
        ("Brokers", commas(image.brokers.keys())),
        ("Topics", image.topics.len().to_string()),
        ("Partitions", partitions.to_string()),
    ]);
    let mut text = format!(
        "{holdings}\n\nA recovery gives up any later change that only other voters hold: to topics, \
         settings, users and ACLs.\nOf several survivors, recover only the one with the highest \
         term, and then the highest index."
    );
    if image.level < FeatureLevel::V2 {
        text += "\nIt also raises the feature level to 2, so no node can run release 0.1.0 again.";
    }
    text
}
