//! Gathers what a node's file, environment and command line say, each value with its origin.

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
    /// Probably a mistake.
    Warning(String),
    Note(String),
}

#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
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

pub(super) struct Value<'a> {
    /// With its placeholders filled in.
    pub text: String,
    pub written: String,
    pub origin: Origin<'a>,
    /// Each text that a provider gave, with its placeholder.
    provided: Vec<(String, String)>,
}

impl Value<'_> {
    /// The problem with its place, and with placeholders in place of what providers gave.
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
        format!("{}: {problem}", self.origin)
    }
}

/// The winning value of each key.
pub(super) type Given<'a> = BTreeMap<String, Value<'a>>;

/// An error has every problem found.
pub(super) fn gather<'a>(
    inputs: Inputs<'a>,
    notices: &mut Vec<Notice>,
) -> Result<Given<'a>, Vec<String>> {
    let mut all = in_order(inputs)?;
    resolve(&mut all, inputs)?;
    let (listeners, mut given) = (known_listeners(&texts(&all)), Given::new());
    for (mut key, value) in all {
        let origin = value.origin;
        match with_own_prefix(&key, &listeners) {
            Some(spelled) => key = spelled,
            None => notices.push(Notice::Warning(format!(
                "{origin}: {key} is for none of this node's listeners, and is ignored"
            ))),
        }
        if let (Some(earlier), Origin::Line(..)) = (given.get(&key), origin)
            && let Origin::Line(_, line) = earlier.origin
            && earlier.written != value.written
        {
            let key = shown_key(&key);
            notices.push(Notice::Warning(format!(
                "{origin}: {key} replaces the value on line {line}"
            )));
        }
        given.insert(key, value);
    }
    Ok(given)
}

/// Every key and value, weakest first.
fn in_order(inputs: Inputs<'_>) -> Result<Vec<(String, Value<'_>)>, Vec<String>> {
    let (mut all, mut problems) = (Vec::new(), Vec::new());
    let mut add = |key, text: String, origin| {
        all.push((key, Value { written: text.clone(), text, origin, provided: Vec::new() }));
    };
    if let Some((file, bytes)) = inputs.file {
        let properties = parse_properties(bytes)
            .map_err(|error| vec![format!("{}: {error}", Origin::Line(file, error.line))])?;
        properties.into_iter().for_each(|it| add(it.key, it.value, Origin::Line(file, it.line)));
    }
    for (variable, meaning) in environment::settings(inputs.env, inputs.host) {
        let origin = Origin::Variable(variable);
        match meaning {
            Ok(settings) => settings.into_iter().for_each(|(key, text)| add(key, text, origin)),
            Err(problem) => problems.push(format!("{origin}: {problem}")),
        }
    }
    for (key, value) in inputs.overrides {
        add(key.trim().into(), value.trim().into(), Origin::Override);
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

/// In lower case, those in use before those that are only mapped.
fn known_listeners(values: &Overrides) -> Vec<String> {
    let mapped = values.get(MAP).and_then(|map| parse_protocol_map(map)).unwrap_or_default();
    let names = named_listeners(values).into_iter().chain(mapped.into_keys());
    names.map(|name| name.to_lowercase()).collect()
}

/// The key with its listener and mechanism spelled as they are looked up, or `None` if it is for an
/// unknown listener. In a variable's name, people write `_` for the `_` and `-` in both.
fn with_own_prefix(key: &str, listeners: &[String]) -> Option<String> {
    let Some(name) = without_listener_prefix(key).filter(|_| broker_table::find(key).is_some())
    else {
        return Some(key.into());
    };
    let mechanisms: &[_] = match name {
        "sasl.jaas.config" | "connections.max.reauth.ms" | "sasl.server.callback.handler.class" => {
            &["", "plain.", "scram-sha-256.", "scram-sha-512.", "gssapi.", "oauthbearer."]
        }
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

/// A line of a PEM key that has lost its backslash reads as a setting's name, and must not be shown.
pub fn shown_key(key: &str) -> &str {
    if key.len() > 24 && !key.contains('.') { "a long word" } else { key }
}
