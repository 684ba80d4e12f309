//! One run from start to end: the brokers, the topics, the load, and the clearing up.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use penstock_client::{Client, Dialer};
use penstock_core::Endpoint;

use crate::conductor::{Conductor, Progress, timeline_interval};
use crate::load::{Launch, Load};
use crate::results::{self, ClusterFacts, Note, Run};
use crate::temp_cluster::TempCluster;
use crate::topics::{self, ADMIN_TIMEOUT};
use crate::{Cores, Settings};

const DEFAULT_REPLICATION_FACTOR: usize = 3;

#[derive(Clone, Debug)]
pub enum Target {
    /// Started for each run, in a new directory under `dir`.
    Own { nodes: u16, dir: PathBuf, overrides: Vec<(String, String)> },
    /// `pids` are those of its brokers that run on this host.
    Running { bootstrap: Vec<Endpoint>, pids: Vec<i32>, dialer: Dialer },
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub target: Target,
    pub cores: Cores,
    pub start_at: Option<SystemTime>,
}

/// Only the main thread may call this: brokers die with the thread that started them.
pub fn run(plan: &Plan, progress: &mut dyn FnMut(Progress)) -> Result<Run> {
    plan.settings.check()?;
    penstock_host::cpus::set_affinity(&plan.cores.generator)?;
    match &plan.target {
        Target::Own { nodes, dir, overrides } => {
            let settings = with_replication_factor(&plan.settings, usize::from(*nodes))?;
            let mut cluster = TempCluster::empty(dir)?;
            let bootstrap =
                cluster.start_combined((*nodes).into(), &plan.cores.brokers, overrides)?;

            let mut client = Client::connect(&bootstrap, ADMIN_TIMEOUT)?;
            topics::await_brokers(&mut client, bootstrap.len())?;
            let facts = ClusterFacts::own(&plan.cores.brokers, &cluster, &bootstrap, overrides);
            let names = topics::names(settings.topics);
            let mut run =
                measure(&mut client, plan, settings, &names, facts, Some(&mut cluster), progress)?;
            let keys: Vec<_> = overrides.iter().map(|(key, _)| key.trim()).collect();
            let messages = cluster.log_messages_about(&keys);
            run.notes.extend(messages.into_iter().map(|text| Note::new("broker_setting", text)));
            Ok(run)
        }
        Target::Running { bootstrap, pids, dialer } => {
            let mut client = Client::connect_with(bootstrap, dialer.clone(), ADMIN_TIMEOUT)?;
            let brokers = client.metadata(Some(&[]))?.brokers.len();
            let settings = with_replication_factor(&plan.settings, brokers)?;
            let facts = ClusterFacts::running(&plan.cores.brokers, bootstrap, brokers, pids);
            let names = topics::names(settings.topics);
            let run = measure(&mut client, plan, settings, &names, facts, None, progress);
            match (run, topics::remove(&mut client, &names)) {
                (Ok(mut run), Err(left)) => {
                    run.notes.push(Note::new("topics_left", format!("Not all is removed: {left}")));
                    Ok(run)
                }
                (Err(error), Err(left)) => bail!("{error:#}. Also, {left}"),
                (run, Ok(())) => run,
            }
        }
    }
}

fn with_replication_factor(settings: &Settings, brokers: usize) -> Result<Settings> {
    let replication_factor =
        settings.replication_factor.unwrap_or(brokers.clamp(1, DEFAULT_REPLICATION_FACTOR) as u16);
    ensure!(
        usize::from(replication_factor) <= brokers,
        "replication factor {replication_factor} needs as many brokers, and the cluster has \
         {brokers}. Lower --replication-factor, or use more nodes"
    );
    Ok(Settings { replication_factor: Some(replication_factor), ..settings.clone() })
}

fn measure(
    client: &mut Client,
    plan: &Plan,
    settings: Settings,
    topics: &[String],
    facts: ClusterFacts,
    own: Option<&mut TempCluster>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Run> {
    topics::create(client, topics, &settings)?;
    let (cpus, interval) = (&plan.cores.generator, timeline_interval(&settings));
    let launch = Launch { settings: &settings, topics, cpus, interval, start_at: plan.start_at };
    let load = Load::start(client, launch)?;
    let cpus = cpus[..load.threads()].to_vec();
    let observed = Conductor::new(load, &settings, &facts.pids, own)?.conduct(progress)?;
    Ok(results::assemble(settings, facts, cpus, observed))
}
