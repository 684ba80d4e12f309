//! Client metrics subscriptions (KIP-714): which clients push which metrics, and how often.

use penstock_core::{ApiError, ErrorCode, Millis};
use regex_lite::{Regex, RegexBuilder};

use super::Overrides;
use super::setting::Effect::Supported;
use super::setting::Kind::{Int, List};
use super::setting::{Setting, items, row};

pub const DEFAULT_PUSH_INTERVAL_MS: Millis = 300_000;
/// The size limit of a compiled pattern. A match takes time in proportion to the compiled size.
const MAX_COMPILED_BYTES: usize = 64 << 10;
pub(super) const INTERVAL: &str = "interval.ms";

/// What `match` can test, in the order in which [`Subscription::matches`] takes the values.
const SELECTORS: [&str; 6] = [
    "client_instance_id",
    "client_id",
    "client_software_name",
    "client_software_version",
    "client_source_address",
    "client_source_port",
];

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "metrics", List, "",
        "The prefixes of the metrics' names, such as org.apache.kafka.producer., or * for all."),
    row(Supported, INTERVAL, Int(100, 3_600_000), "300000", "How often a client pushes its metrics."),
    row(Supported, "match", List, "",
        "SELECTOR=REGEX entries, all of which a client must match. Without any, every client matches."),
];

#[derive(Debug)]
pub struct Subscription {
    pub metrics: Vec<String>,
    pub interval_ms: Millis,
    /// The pattern of each selector. As in Kafka, a selector's last entry counts.
    patterns: [Option<Regex>; SELECTORS.len()],
}

impl Subscription {
    /// Compiles a subscription. Fails for an invalid `match`.
    pub fn read(overrides: &Overrides) -> Result<Self, ApiError> {
        let text = |name: &str| overrides.get(name).map_or("", |value| value.trim());
        let mut patterns: [_; SELECTORS.len()] = Default::default();
        let invalid = |cause: String| ErrorCode::InvalidConfig.because(cause);
        for entry in items(text("match")) {
            let found = entry.split_once('=').and_then(|(selector, regex)| {
                let at = SELECTORS.iter().position(|known| *known == selector.trim())?;
                Some((at, regex.trim())).filter(|_| !regex.is_empty())
            });
            let (at, regex) = found.ok_or_else(|| {
                invalid(format!(
                    "match cannot have {entry:.200}: an entry is SELECTOR=REGEX, with one of {}",
                    SELECTORS.join(", ")
                ))
            })?;
            patterns[at] = Some(regex);
        }
        let mut compiled: [_; SELECTORS.len()] = Default::default();
        for (at, regex) in patterns.into_iter().enumerate() {
            compiled[at] = regex.map(whole_match).transpose().map_err(|cause| {
                invalid(format!("match has an invalid regex for {}: {cause}", SELECTORS[at]))
            })?;
        }
        Ok(Self {
            metrics: items(text("metrics")).map(String::from).collect(),
            interval_ms: text(INTERVAL).parse().unwrap_or(DEFAULT_PUSH_INTERVAL_MS),
            patterns: compiled,
        })
    }

    /// Whether the subscription is for a client with this instance id, client id, software name,
    /// software version, address and port.
    pub fn matches(&self, client: [&str; SELECTORS.len()]) -> bool {
        let mut pairs = self.patterns.iter().zip(client);
        pairs.all(|(pattern, value)| pattern.as_ref().is_none_or(|it| it.is_match(value)))
    }
}

fn whole_match(regex: &str) -> Result<Regex, regex_lite::Error> {
    let build = |regex: &str| RegexBuilder::new(regex).size_limit(MAX_COMPILED_BYTES).build();
    // The regex must compile alone too, since one such as `a)(b` is valid only in the brackets.
    build(regex).and_then(|_| build(&format!("^(?:{regex})$")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_match(text: &str) -> Result<Subscription, ApiError> {
        Subscription::read(&[("match".into(), text.into())].into())
    }

    #[test]
    fn a_client_must_match_every_selector_in_whole() {
        let subscription = with_match("client_id = app|web, client_source_port=9.*").unwrap();
        let matches = |id, port| subscription.matches(["", id, "", "", "", port]);
        assert!(matches("web", "90") && !matches("web", "80") && !matches("apps", "90"));
        assert!(with_match("").unwrap().matches([""; 6]));
    }

    #[test]
    fn an_entry_needs_a_known_selector_and_a_valid_regex() {
        for text in
            ["client_id", "client_id=", "user=a", "client_id=a)(b", "client_id=(a{99}){999}"]
        {
            assert_eq!(with_match(text).unwrap_err().code, ErrorCode::InvalidConfig, "{text}");
        }
    }
}
