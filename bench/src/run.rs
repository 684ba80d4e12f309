//! One run from start to end: the brokers, the topics, the load and the cleanup.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use penstock_client::{Client, Dialer};
use penstock_core::Endpoint;

use crate::load::{Load, LoadSpec};
use crate::phases::{PhaseDriver, Progress, timeline_interval};
use crate::results::{self, ClusterInfo, Note, Run};
use crate::temp_cluster::{TempCluster, is_on_tmpfs};
use crate::topics::{self, ADMIN_TIMEOUT};
use crate::{Cores, Settings};

const DEFAULT_REPLICATION_FACTOR: usize = 3;

#[derive(Clone, Debug)]
pub enum Target {
    /// A cluster that is started for each run, in a new directory under `dir`.
    Local { nodes: u16, dir: PathBuf, overrides: Vec<(String, String)> },
    /// A cluster that is already running. `pids` are the process ids of its brokers on this host.
    Running { bootstrap: Vec<Endpoint>, pids: Vec<i32>, dialer: Dialer },
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub target: Target,
    pub cores: Cores,
    pub start_at: Option<SystemTime>,
}

/// Makes one run. Only the main thread may call this, because brokers die with the thread that
/// started them.
pub fn run(plan: &Plan, progress: &mut dyn FnMut(Progress)) -> Result<Run> {
    plan.settings.check()?;
    penstock_host::cpus::set_affinity(&plan.cores.generator)?;
    let info = |bootstrap: &[Endpoint], brokers, pids| {
        let bootstrap = bootstrap.iter().map(Endpoint::to_string).collect();
        let cpus = plan.cores.brokers.clone();
        ClusterInfo { bootstrap, brokers, pids, cpus, ..ClusterInfo::default() }
    };
    let names = topics::names(plan.settings.topics);
    match &plan.target {
        Target::Local { nodes, dir, overrides } => {
            let settings = with_replication_factor(&plan.settings, usize::from(*nodes))?;
            let mut cluster = TempCluster::empty(dir)?;
            let bootstrap =
                cluster.start_combined((*nodes).into(), &plan.cores.brokers, overrides)?;

            let mut client = Client::connect(&bootstrap, ADMIN_TIMEOUT)?;
            topics::await_brokers(&mut client, bootstrap.len())?;
            let info = ClusterInfo {
                is_own: true,
                overrides: overrides.iter().cloned().collect(),
                is_on_tmpfs: is_on_tmpfs(cluster.dir()),
                data_dir: Some(dir.clone()),
                ..info(&bootstrap, bootstrap.len(), cluster.processes.pids())
            };
            let mut run =
                measure(&mut client, plan, settings, &names, info, Some(&mut cluster), progress)?;
            let keys: Vec<_> = overrides.iter().map(|(key, _)| key.trim()).collect();
            let messages = cluster.log_messages_about(&keys);
            run.notes.extend(messages.into_iter().map(|text| Note::new("broker_setting", text)));
            Ok(run)
        }
        Target::Running { bootstrap, pids, dialer } => {
            let mut client = Client::connect_with(bootstrap, dialer.clone(), ADMIN_TIMEOUT)?;
            let brokers = client.metadata(Some(&[]))?.brokers.len();
            let settings = with_replication_factor(&plan.settings, brokers)?;
            let info = info(bootstrap, brokers, pids.clone());
            let run = measure(&mut client, plan, settings, &names, info, None, progress);
            match (run, topics::remove(&mut client, &names, &plan.settings)) {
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
    mut info: ClusterInfo,
    own: Option<&mut TempCluster>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Run> {
    topics::create(client, topics, &settings)?;
    info.ask(client, &topics[0]);
    let (cpus, interval) = (&plan.cores.generator, timeline_interval(&settings));
    let spec = LoadSpec { settings: &settings, topics, cpus, interval, start_at: plan.start_at };
    let load = Load::start(client, spec)?;
    let cpus = cpus[..load.threads()].to_vec();
    let measurements = PhaseDriver::new(load, &settings, &info.pids, own)?.run(progress)?;
    topics::check_commits(client, &measurements.committed)?;
    Ok(results::assemble(settings, info, cpus, measurements))
}
