//! Gathers a node's settings from its file, its environment and its command line, and says what
//! is wrong with them or will have no effect.

use std::collections::BTreeMap;
use std::fmt;

use super::alter::broker_suggestion;
use super::broker_table::{self, PROTOCOL_VERSION, without_listener_prefix};
use super::listeners::parse_listeners;
use super::setting::Effect;
use super::{NodeConfig, Overrides, environment, inert_table, parse_properties, security_table};

const KRAFT_SETTINGS: &str = "Penstock keeps its metadata itself, as Kafka does in KRaft mode. \
For a single node, replace the setting with these and run `penstock storage format`:
    process.roles=broker,controller
    node.id=1
    controller.quorum.voters=1@localhost:9093
    listeners=PLAINTEXT://:9092,CONTROLLER://:9093
    controller.listener.names=CONTROLLER";

/// Where settings come from. Each source overrides those before it.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The file's name and contents.
    pub file: Option<(&'a str, &'a [u8])>,
    pub env: &'a [(String, String)],
    pub overrides: &'a [(String, String)],
    pub host_name: &'a str,
}

#[derive(Debug)]
pub struct Loaded {
    pub config: NodeConfig,
    pub notices: Vec<Notice>,
}

/// Something to tell the operator that does not stop the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Probably a mistake.
    Warning(String),
    Note(String),
}

/// Every problem found, each saying where it is.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct SettingsError(pub Vec<String>);

#[derive(Clone, Copy)]
enum Origin<'a> {
    Line(&'a str, usize),
    Variable(&'a str),
    Override,
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(file, line) => write!(f, "{file}, line {line}"),
            Self::Variable(name) => write!(f, "variable {name}"),
            Self::Override => write!(f, "--override"),
        }
    }
}

/// The winning value of each key.
type Given<'a> = BTreeMap<String, (String, Origin<'a>)>;

pub fn load(inputs: Inputs) -> Result<Loaded, SettingsError> {
    let mut notices = Vec::new();
    let given = gather(inputs, &mut notices)?;
    let mut values = screen(&given, &mut notices)?;
    if inputs.file.is_none() {
        add_built_in(&mut values, &mut notices);
    }
    // Tools look the id up under either name.
    for (from, to) in [("node.id", "broker.id"), ("broker.id", "node.id")] {
        if let Some(id) = values.get(from).cloned() {
            values.entry(to.into()).or_insert(id);
        }
    }
    match NodeConfig::read(&values, inputs.file.is_some(), inputs.host_name) {
        Ok(config) => Ok(Loaded { config, notices }),
        Err((key, problem)) => Err(SettingsError(vec![match (given.get(key), inputs.file) {
            (Some((_, origin)), _) => format!("{origin}: {problem}"),
            (None, Some((file, _))) => format!("{file}: {problem}"),
            (None, None) => problem,
        }])),
    }
}

fn gather<'a>(inputs: Inputs<'a>, notices: &mut Vec<Notice>) -> Result<Given<'a>, SettingsError> {
    let mut given = Given::new();
    if let Some((file, bytes)) = inputs.file {
        let properties = parse_properties(bytes).map_err(|error| {
            SettingsError(vec![format!("{}: {error}", Origin::Line(file, error.line))])
        })?;
        for property in properties {
            let (key, origin) = (property.key, Origin::Line(file, property.line));
            if let Some((value, Origin::Line(_, line))) = given.get(&key)
                && *value != property.value
            {
                let warning = format!("{origin}: {key} replaces the value on line {line}");
                notices.push(Notice::Warning(warning));
            }
            given.insert(key, (property.value, origin));
        }
    }
    for (variable, value) in inputs.env {
        if let Some(key) = environment::setting_key(variable, value) {
            given.insert(key, (value.trim().into(), Origin::Variable(variable)));
        }
    }
    for (key, value) in inputs.overrides {
        given.insert(key.trim().into(), (value.trim().into(), Origin::Override));
    }
    Ok(given)
}

/// Checks each value alone, and keeps those of declared settings.
fn screen(given: &Given, notices: &mut Vec<Notice>) -> Result<Overrides, SettingsError> {
    let (mut values, mut errors) = (Overrides::new(), Vec::new());
    let (mut not_yet, mut never) = (Vec::new(), Vec::new());
    for (key, (value, origin)) in given {
        let per_listener = without_listener_prefix(key);
        let name = per_listener.unwrap_or(key);
        let setting = broker_table::ALL.get(name);
        let is_in_place =
            per_listener.is_none() || security_table::BY_LISTENER.iter().any(|it| it.name == name);
        if let Some(Err(problem)) = setting.map(|setting| setting.check(value)) {
            errors.push(format!("{origin}: {problem}"));
            continue;
        }
        match setting.map(|setting| setting.effect).or_else(|| inert_table::effect_of(name)) {
            _ if key == "zookeeper.connect" && !value.is_empty() => {
                let problem = format!("{origin}: {key} cannot be used. {KRAFT_SETTINGS}");
                match given.contains_key("process.roles") {
                    true => never.push(key.as_str()),
                    false => errors.push(problem),
                }
            }
            Some(Effect::Never) => never.push(key),
            Some(Effect::NotYet) => not_yet.push(key.as_str()),
            Some(_) if !is_in_place => not_yet.push(key),
            Some(_) => {}
            None => {
                let hint = broker_suggestion(name);
                let warning =
                    format!("{origin}: {} is not a setting and is ignored{hint}", shown_key(key));
                notices.push(Notice::Warning(warning));
            }
        }
        if setting.is_some() && is_in_place && key != PROTOCOL_VERSION {
            values.insert(
                if per_listener.is_some() { key.to_lowercase() } else { key.clone() },
                value.clone(),
            );
        }
    }
    for (keys, why) in [
        (not_yet, "no effect yet, as Penstock lacks their features"),
        (never, "no effect, as they tune parts of Kafka's JVM broker that Penstock does not have"),
    ] {
        if !keys.is_empty() {
            notices.push(Notice::Note(format!("these settings have {why}: {}", keys.join(", "))));
        }
    }
    if errors.is_empty() { Ok(values) } else { Err(SettingsError(errors)) }
}

/// A line of a PEM key that has lost its backslash reads as a setting's name, and must not be shown.
pub fn shown_key(key: &str) -> &str {
    if key.len() > 24 && !key.contains('.') { "a long word" } else { key }
}

/// Stands in for the file: one combined node that only this machine can reach.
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
