//! Loads a node's settings, and says what is wrong with them or will have no effect.

use super::alter::broker_suggestion;
use super::broker_table::{self, without_listener_prefix};
use super::environment::BITNAMI_PREFIX;
use super::ignored_table::{self, PROTOCOL_VERSION};
use super::security::resolve_limited_hosts;
use super::setting::{Effect, Kind};
use super::sources::{Inputs, Location, Notice, RawSettings, collect_settings, shown_key};
use super::syntax::{MAP, parse_listeners};
use super::{Isolated, NodeConfig, Overrides, consistency, jvm_flags, providers, security_table};

const KRAFT_SETTINGS: &str = "Penstock keeps its metadata itself, as Kafka does in KRaft mode. \
For a single node, replace the setting with these and run `penstock storage format`:
    process.roles=broker,controller
    node.id=1
    controller.quorum.voters=1@localhost:9093
    listeners=PLAINTEXT://:9092,CONTROLLER://:9093
    controller.listener.names=CONTROLLER";

/// The settings whose values may not start with a quote, as they might in a shell script. The quote
/// would become a part of a path or a name.
const QUOTES_MISLEAD: [&str; 4] = ["log.dirs", "log.dir", "metadata.log.dir", "super.users"];

#[derive(Debug)]
pub struct Loaded {
    pub config: NodeConfig,
    pub notices: Vec<Notice>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .problems.join("\n"))]
pub struct SettingsError {
    /// Every problem found, each with its location.
    pub problems: Vec<String>,
    /// The notices so far. An ignored setting often explains why another setting is missing.
    pub notices: Vec<Notice>,
}

pub fn load(inputs: Inputs) -> Result<Loaded, SettingsError> {
    let mut notices = Vec::new();
    match read(inputs, &mut notices) {
        Ok(config) => Ok(Loaded { config, notices }),
        Err(problems) => Err(SettingsError { problems, notices }),
    }
}

impl NodeConfig {
    /// The settings of a node started with no file and these overrides, on a host `localhost`.
    pub fn from_pairs(pairs: &[(&str, &str)]) -> Result<Self, SettingsError> {
        let overrides: Vec<_> = pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        let inputs =
            Inputs { file: None, env: &[], overrides: &overrides, host: &Isolated("localhost") };
        Ok(load(inputs)?.config)
    }
}

fn read(inputs: Inputs, notices: &mut Vec<Notice>) -> Result<NodeConfig, Vec<String>> {
    let raw = collect_settings(inputs, notices)?;
    let mut values = validate_each(&raw, notices)?;
    if inputs.file.is_none() {
        add_built_in(&mut values, notices);
    }
    // Tools look up the node's id under either name.
    for (from, to) in [("node.id", "broker.id"), ("broker.id", "node.id")] {
        if let Some(id) = values.get(from).cloned() {
            values.entry(to.into()).or_insert(id);
        }
    }
    add_bitnami_default(&mut values, &raw);
    fit_heartbeat(&mut values, notices);
    jvm_flags::add_jaas_file(&mut values, inputs.env, inputs.host).map_err(|it| vec![it])?;
    let place = |(key, problem): (&str, String)| match (raw.get(key), inputs.file) {
        (Some(value), _) => vec![value.problem(&problem)],
        (None, Some((file, _))) => vec![format!("{file}: {problem}")],
        (None, None) => vec![problem],
    };
    resolve_limited_hosts(&mut values, inputs.host).map_err(place)?;
    let mut config =
        NodeConfig::read(&values, inputs.file.is_some(), inputs.host).map_err(place)?;
    consistency::check(&config).map_err(place)?;
    jvm_flags::check_tls(&config, inputs.env).map_err(|it| vec![it])?;
    // Free text from a config provider may be a secret, so DescribeConfigs shows the placeholder
    // instead.
    let is_free_text =
        |key| broker_table::find(key).is_some_and(|it| matches!(it.kind, Kind::Text | Kind::List));
    let provided = raw.iter().filter(|(key, it)| it.text != it.written && is_free_text(key));
    for (key, value) in provided {
        config.values.entry(key.clone()).and_modify(|text| text.clone_from(&value.written));
    }
    Ok(config)
}

/// Bitnami's image requires client certificates (mTLS) by default.
fn add_bitnami_default(values: &mut Overrides, raw: &RawSettings) {
    let is_bitnami = |key: &str| {
        let location = raw.get(key).map(|value| value.location);
        matches!(location, Some(Location::Variable(name)) if name.starts_with(BITNAMI_PREFIX))
    };
    if is_bitnami("listeners") || is_bitnami(MAP) {
        values.entry("ssl.client.auth".into()).or_insert("required".into());
    }
}

/// Lowers a heartbeat interval that fits Kafka's default session timeout but not Penstock's shorter
/// one. The session timeout cannot be raised here instead, since the controller decides it.
fn fit_heartbeat(values: &mut Overrides, notices: &mut Vec<Notice>) {
    const HEARTBEAT: &str = "broker.heartbeat.interval.ms";
    const SESSION: &str = "broker.session.timeout.ms";
    let number = |text: Option<&str>| text.and_then(|it| it.parse::<u64>().ok()).unwrap_or(0);
    let session = number(broker_table::ALL[SESSION].default);
    let (asked, longest) = (number(values.get(HEARTBEAT).map(String::as_str)), session / 3);
    if asked > longest && !values.contains_key(SESSION) {
        values.insert(HEARTBEAT.into(), longest.to_string());
        notices.push(Notice::Note(format!(
            "{HEARTBEAT} is lowered from {asked} to {longest}, to fit the default {SESSION} of \
             {session}. To keep it, set {SESSION} on every node"
        )));
    }
}

/// Validates each value by itself, and keeps the values of declared settings.
fn validate_each(raw: &RawSettings, notices: &mut Vec<Notice>) -> Result<Overrides, Vec<String>> {
    let (mut values, mut errors) = (Overrides::new(), Vec::new());
    let (mut unimplemented, mut inapplicable) = (Vec::new(), Vec::new());
    let is_read = |key: &str| !providers::is_key(key) || key == providers::KEY;
    for (key, entry) in raw.iter().filter(|(key, _)| is_read(key)) {
        let (value, location) = (&entry.text, entry.location);
        let per_listener = without_listener_prefix(key);
        let name = per_listener.unwrap_or(key);
        let setting = broker_table::ALL.get(name);
        let is_in_place = per_listener.is_none() || security_table::is_by_listener(name);
        if let Some(Err(problem)) = setting.map(|setting| setting.check(value)) {
            errors.push(entry.problem(&problem));
            continue;
        }
        if QUOTES_MISLEAD.contains(&name) && value.starts_with(['"', '\'']) {
            let problem = format!("{key} begins with a quote, which would be a part of its value");
            errors.push(entry.problem(&problem));
            continue;
        }
        if let Some(meant) = security_table::misspelled(key, name).filter(|_| setting.is_none()) {
            let shown = shown_key(key).escape_debug();
            errors.push(format!(
                "{location}: {shown} is not a setting, and ignoring it could leave this node open; \
                 did you mean {meant}?"
            ));
            continue;
        }
        match setting.map(|setting| setting.effect).or_else(|| ignored_table::effect_of(name)) {
            _ if key == "zookeeper.connect" && !value.is_empty() => {
                let problem = format!("{location}: {key} cannot be used. {KRAFT_SETTINGS}");
                match raw.contains_key("process.roles") {
                    true => inapplicable.push(key.as_str()),
                    false => errors.push(problem),
                }
            }
            Some(Effect::Inapplicable) => inapplicable.push(key),
            Some(Effect::Unimplemented) => unimplemented.push(key.as_str()),
            Some(_) if !is_in_place => unimplemented.push(key),
            Some(_) => {}
            None => {
                let hint = broker_suggestion(name);
                let warning =
                    format!("{location}: {} is not a setting and is ignored{hint}", shown_key(key));
                notices.push(Notice::Warning(warning));
            }
        }
        if setting.is_some() && is_in_place && key != PROTOCOL_VERSION {
            let key = if per_listener.is_some() { key.to_lowercase() } else { key.clone() };
            values.insert(key, value.clone());
        }
    }
    for (keys, why) in [
        (unimplemented, "no effect yet, as Penstock lacks their features"),
        (
            inapplicable,
            "no effect, as they tune parts of Kafka's JVM broker that Penstock does not have",
        ),
    ] {
        if !keys.is_empty() {
            notices.push(Notice::Note(format!("these settings have {why}: {}", keys.join(", "))));
        }
    }
    if errors.is_empty() { Ok(values) } else { Err(errors) }
}

/// Adds the defaults for a start without a file: one combined node that only this machine can
/// reach.
fn add_built_in(values: &mut Overrides, notices: &mut Vec<Notice>) {
    if values.contains_key("advertised.listeners") && !values.contains_key("listeners") {
        let warning = "advertised.listeners is set but listeners is not, so only this machine can \
                       connect; set listeners=PLAINTEXT://:9092 to accept others";
        notices.push(Notice::Warning(warning.into()));
    }
    let listeners = values.get("listeners").and_then(|text| parse_listeners(text));
    let has_controller = listeners.iter().flatten().any(|(name, _)| name == "CONTROLLER");
    let mut unless_set = |keys: &[&str], value: &str| {
        if !keys.iter().any(|&key| values.contains_key(key)) {
            values.insert(keys[0].into(), value.into());
        }
    };
    unless_set(&["process.roles"], "broker,controller");
    unless_set(&["node.id", "broker.id"], "1");
    unless_set(&["listeners"], "PLAINTEXT://localhost:9092");
    unless_set(&["http.listener"], super::DEFAULT_HTTP_LISTENER);
    unless_set(&["log.dirs", "log.dir"], "./penstock-data");
    if has_controller {
        unless_set(&["controller.listener.names"], "CONTROLLER");
    }
}
