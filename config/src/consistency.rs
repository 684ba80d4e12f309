//! Checks a node's settings against each other: its quorum, listeners, roles and limits.

use penstock_core::metadata::cordon;
use penstock_core::protocol::CORDONED_LOG_DIRS;

use super::setting::Conflict;
use super::syntax::CONTROLLER_NAMES;
use super::{Listener, MAX_CONTROLLERS, NodeConfig};

pub(super) fn check(config: &NodeConfig) -> Result<(), Conflict> {
    check_quorum(config)?;
    check_ports(&config.listeners)?;
    check_roles(config)?;
    check_cordon(config)?;
    check_limits(config)
}

fn check_cordon(config: &NodeConfig) -> Result<(), Conflict> {
    let settings = config.for_controller();
    let Some(cordoned) = settings.get(CORDONED_LOG_DIRS) else { return Ok(()) };
    cordon::check_cordoned(cordoned, &settings[cordon::LOG_DIRS])
        .map_err(|problem| (CORDONED_LOG_DIRS, problem))
}

fn check_quorum(config: &NodeConfig) -> Result<(), Conflict> {
    const KEY: &str = "controller.quorum.voters";
    if !config.is_broker && !config.is_controller {
        let problem = "process.roles is not set: it must be broker, controller or both, \
                       as in process.roles=broker,controller";
        return Err(("process.roles", problem.into()));
    }
    let id = config.node_id;
    let votes = config.voters.iter().any(|(voter, _)| *voter == id);
    let named = config.voters.len() + config.bootstrap_controllers.len();
    let problem = if named > MAX_CONTROLLERS {
        format!(
            "{KEY} and controller.quorum.bootstrap.servers may name {MAX_CONTROLLERS} \
             controllers in all, not {named}"
        )
    } else if config.voters.is_empty() {
        if config.is_controller || !config.bootstrap_controllers.is_empty() {
            return Ok(());
        }
        format!("a broker needs {KEY} or controller.quorum.bootstrap.servers")
    } else if config.is_controller && !votes {
        format!("{KEY} must include node.id {id}, since process.roles has controller")
    } else if votes && !config.is_controller {
        format!("{KEY} includes node.id {id}, but process.roles lacks controller")
    } else {
        return Ok(());
    };
    Err((KEY, problem))
}

fn check_limits(config: &NodeConfig) -> Result<(), Conflict> {
    let conflict = |key, value: u64, rule: String| {
        Err((key, format!("{key} cannot be {value}: it must be {rule}")))
    };
    let (heartbeat, session) =
        (config.broker_heartbeat_interval_ms, config.broker_session_timeout_ms);
    if heartbeat >= session {
        let rule = format!("less than broker.session.timeout.ms, {session}");
        return conflict("broker.heartbeat.interval.ms", heartbeat, rule);
    }
    let (wait, lag) = (config.replica_fetch_wait_max_ms, config.replica_lag_time_max_ms);
    if wait > lag {
        let rule = format!("at least replica.fetch.wait.max.ms, {wait}");
        return conflict("replica.lag.time.max.ms", lag, rule);
    }
    match (config.num_shards, &config.shard_cpus) {
        (Some(shards), Some(cpus)) if shards != cpus.len() => {
            let rule = format!("the number of CPUs in shard.cpus, {}", cpus.len());
            conflict("num.shards", shards as u64, rule)
        }
        (_, Some(_)) if !(config.shards_use_smt_siblings && config.shards_use_irq_cpus) => {
            let other = match config.shards_use_smt_siblings {
                true => "shard.irq.cpus.enable",
                false => "shard.smt.siblings.enable",
            };
            Err((other, format!("{other}=false has no effect beside shard.cpus: remove one")))
        }
        _ => Ok(()),
    }
}

fn check_ports(listeners: &[Listener]) -> Result<(), Conflict> {
    for (i, later) in listeners.iter().enumerate() {
        let clashes = |earlier: &&Listener| {
            let (a, b) = (&earlier.bind, &later.bind);
            let overlap = a.host == b.host || a.host.is_empty() || b.host.is_empty();
            a.port == b.port && a.port != 0 && overlap
        };
        if let Some(earlier) = listeners[..i].iter().find(clashes) {
            let (a, b, port) = (&earlier.name, &later.name, later.bind.port);
            return Err(("listeners", format!("listeners {a} and {b} cannot share port {port}")));
        }
    }
    Ok(())
}

fn check_roles(config: &NodeConfig) -> Result<(), Conflict> {
    let (controllers, brokers): (Vec<_>, Vec<_>) =
        config.listeners.iter().partition(|listener| listener.is_controller);
    let needs_controller_port = config.is_controller && !config.is_alone_by_default();
    let problem = match (controllers.first(), brokers.first()) {
        (None, _) if needs_controller_port => format!(
            "listeners has none for the controller: add one such as CONTROLLER://:9093, \
             and name it in {CONTROLLER_NAMES}"
        ),
        (_, None) if config.is_broker => {
            "listeners has none for clients: add one such as PLAINTEXT://:9092".into()
        }
        (Some(Listener { name, .. }), _) if !config.is_controller => format!(
            "listeners has the controller listener {name}, but process.roles lacks controller"
        ),
        (_, Some(Listener { name, .. })) if !config.is_broker => format!(
            "listeners has {name}, which is not in {CONTROLLER_NAMES}, \
             but process.roles lacks broker"
        ),
        _ => return check_inter_broker(config, &brokers),
    };
    Err(("listeners", problem))
}

fn check_inter_broker(config: &NodeConfig, brokers: &[&Listener]) -> Result<(), Conflict> {
    const KEY: &str = "inter.broker.listener.name";
    const PROTOCOL: &str = "security.inter.broker.protocol";
    let names: Vec<_> = brokers.iter().map(|listener| listener.name.as_str()).collect();
    let wanted = config.inter_broker_listener.as_str();
    let spoken = config.listener_for_brokers().map(|listener| listener.security.protocol());
    match (spoken, config.values.get(PROTOCOL)) {
        _ if !config.is_broker => Ok(()),
        _ if !names.contains(&wanted) => Err((
            KEY,
            format!("{KEY} cannot be {wanted:?}: it must be one of {}", names.join(", ")),
        )),
        (Some(spoken), Some(asked)) if spoken != asked && asked != "PLAINTEXT" => Err((
            PROTOCOL,
            format!("{PROTOCOL} is {asked}, but the brokers' listener {wanted} speaks {spoken}"),
        )),
        _ => Ok(()),
    }
}
