//! Collects a node's settings from its file, the environment and the command line, and records
//! where each value came from.

use std::collections::BTreeMap;
use std::fmt;

use super::broker_table::{self, without_listener_prefix};
use super::providers::{self, Providers};
use super::syntax::{MAP, named_listeners, parse_protocol_map};
use super::{Host, Overrides, environment, parse_properties};

/// Where settings come from. Each source overrides those before it.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// The file's name and contents.
    pub file: Option<(&'a str, &'a [u8])>,
    pub env: &'a [(String, String)],
    pub overrides: &'a [(String, String)],
    pub host: &'a dyn Host,
}

/// Something to tell the operator that does not stop the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A probable mistake in the settings.
    Warning(String),
    Note(String),
}

#[derive(Clone, Copy)]
pub(super) enum Location<'a> {
    Line(&'a str, usize),
    Variable(&'a str),
    Override,
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(file, line) => write!(f, "{file}, line {line}"),
            Self::Variable(name) => write!(f, "variable {name}"),
            Self::Override => write!(f, "--override"),
        }
    }
}

pub(super) struct Value<'a> {
    /// The value with its placeholders resolved.
    pub text: String,
    pub written: String,
    pub location: Location<'a>,
    /// Each text that a config provider supplied, with its placeholder.
    provided: Vec<(String, String)>,
}

impl Value<'_> {
    /// Prefixes a problem with the value's location, and replaces any text from a config provider
    /// with its placeholder.
    pub fn problem(&self, problem: &str) -> String {
        let mut problem =
            problem.replace(&format!("{:?}", self.text), &format!("{:?}", self.written));
        for (text, placeholder) in &self.provided {
            // A message may quote one item of a list, or a name in upper case.
            let items = text.split([',', ';']).map(str::trim).filter(|item| item.len() > 3);
            let forms =
                items.flat_map(|it| [it.into(), it.escape_debug().to_string(), it.to_uppercase()]);
            for form in forms.filter(|form: &String| !placeholder.contains(form)) {
                problem = problem.replace(&form, placeholder);
            }
        }
        format!("{}: {problem}", self.location)
    }
}

/// The winning value of each key.
pub(super) type RawSettings<'a> = BTreeMap<String, Value<'a>>;

/// Merges all the sources. An error lists every problem found.
pub(super) fn collect_settings<'a>(
    inputs: Inputs<'a>,
    notices: &mut Vec<Notice>,
) -> Result<RawSettings<'a>, Vec<String>> {
    let mut all = in_order(inputs)?;
    resolve(&mut all, inputs)?;
    let (listeners, mut raw) = (known_listeners(&texts(&all)), RawSettings::new());
    for (mut key, value) in all {
        let location = value.location;
        match with_own_prefix(&key, &listeners) {
            Some(spelled) => key = spelled,
            None => notices.push(Notice::Warning(format!(
                "{location}: {key} is for none of this node's listeners, and is ignored"
            ))),
        }
        if let (Some(earlier), Location::Line(..)) = (raw.get(&key), location)
            && let Location::Line(_, line) = earlier.location
            && earlier.written != value.written
        {
            let key = shown_key(&key);
            notices.push(Notice::Warning(format!(
                "{location}: {key} replaces the value on line {line}"
            )));
        }
        raw.insert(key, value);
    }
    Ok(raw)
}

/// Every key and value, in rising order of precedence.
fn in_order(inputs: Inputs<'_>) -> Result<Vec<(String, Value<'_>)>, Vec<String>> {
    let (mut all, mut problems) = (Vec::new(), Vec::new());
    let mut add = |key, text: String, location| {
        all.push((key, Value { written: text.clone(), text, location, provided: Vec::new() }));
    };
    if let Some((file, bytes)) = inputs.file {
        let properties = parse_properties(bytes)
            .map_err(|error| vec![format!("{}: {error}", Location::Line(file, error.line))])?;
        properties.into_iter().for_each(|it| add(it.key, it.value, Location::Line(file, it.line)));
    }
    for (variable, translation) in environment::settings(inputs.env, inputs.host) {
        let location = Location::Variable(variable);
        match translation {
            Ok(settings) => settings.into_iter().for_each(|(key, text)| add(key, text, location)),
            Err(problem) => problems.push(format!("{location}: {problem}")),
        }
    }
    for (key, value) in inputs.overrides {
        add(key.trim().into(), value.trim().into(), Location::Override);
    }
    if problems.is_empty() { Ok(all) } else { Err(problems) }
}

fn texts(all: &[(String, Value)]) -> Overrides {
    all.iter().map(|(key, value)| (key.clone(), value.text.clone())).collect()
}

/// Fills in the placeholders of the values that will be read.
fn resolve(all: &mut [(String, Value)], inputs: Inputs) -> Result<(), Vec<String>> {
    let winners: BTreeMap<_, _> = all.iter().zip(0..).map(|(it, at)| (it.0.clone(), at)).collect();
    let providers = Providers::new(&texts(all), inputs.env, inputs.host)
        .map_err(|(key, problem)| vec![all[winners[&key]].1.problem(&problem)])?;
    let mut problems = Vec::new();
    for (key, &at) in &winners {
        let value = &mut all[at].1;
        if broker_table::find(key).is_some() && !providers::is_key(key) {
            match providers.resolve(&value.written, broker_table::is_secret(key)) {
                Ok(resolved) => (value.text, value.provided) = (resolved.value, resolved.parts),
                Err(why) => problems.push(value.problem(&format!("{key} {why}"))),
            }
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// The listener names in lower case: first those in use, then those that appear only in the
/// protocol map.
fn known_listeners(values: &Overrides) -> Vec<String> {
    let mapped = values.get(MAP).and_then(|map| parse_protocol_map(map)).unwrap_or_default();
    let names = named_listeners(values).into_iter().chain(mapped.into_keys());
    names.map(|name| name.to_lowercase()).collect()
}

/// Normalises the listener and mechanism in a key's prefix. Returns `None` if the listener is
/// unknown. Environment variables often use `_` for the `_` and `-` in those names.
fn with_own_prefix(key: &str, listeners: &[String]) -> Option<String> {
    let Some(name) = without_listener_prefix(key).filter(|_| broker_table::find(key).is_some())
    else {
        return Some(key.into());
    };
    let mechanisms: &[_] = match name {
        "sasl.jaas.config" | "connections.max.reauth.ms" | "sasl.server.callback.handler.class" => {
            &["", "plain.", "scram-sha-256.", "scram-sha-512.", "gssapi.", "oauthbearer."]
        }
        _ if name.starts_with("sasl.oauthbearer.") => &["", "oauthbearer."],
        _ => &[""],
    };
    let spellings = listeners.iter().flat_map(|listener| {
        mechanisms
            .iter()
            .map(move |mechanism| format!("listener.name.{listener}.{mechanism}{name}"))
    });
    let (key, loosely) = (key.to_lowercase(), |key: &str| key.replace(['_', '-'], "."));
    let alike = spellings.filter(|spelled| loosely(spelled) == loosely(&key));
    alike.min_by_key(|spelled| *spelled != key)
}

/// A key as it may appear in a message. A line of a PEM key that has lost its backslash reads as a
/// setting's name, and must not be shown.
pub fn shown_key(key: &str) -> &str {
    if key.len() > 24 && !key.contains('.') { "a long word" } else { key }
}
