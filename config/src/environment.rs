//! Maps `KAFKA_*` variables to settings, as the container images of Apache, Confluent and Bitnami do.

use std::path::Path;

use super::properties::secret_text;
use super::{Host, broker_table};

/// Where the images of Apache and Confluent look for the files that their variables name.
const SECRETS: &str = "/etc/kafka/secrets";
pub(super) const BITNAMI_PREFIX: &str = "KAFKA_CFG_";

/// How a variable gives the value of its settings.
#[derive(Clone, Copy)]
enum Value {
    AsItIs,
    PathInSecrets,
    FileInSecrets,
}

/// The variables of the images that are not named after their settings.
const ALIASES: &[(&str, Value, &[&str])] = &[
    ("SSL_KEYSTORE_FILENAME", Value::PathInSecrets, &["ssl.keystore.location"]),
    ("SSL_TRUSTSTORE_FILENAME", Value::PathInSecrets, &["ssl.truststore.location"]),
    ("SSL_KEY_CREDENTIALS", Value::FileInSecrets, &["ssl.key.password"]),
    ("SSL_KEYSTORE_CREDENTIALS", Value::FileInSecrets, &["ssl.keystore.password"]),
    ("SSL_TRUSTSTORE_CREDENTIALS", Value::FileInSecrets, &["ssl.truststore.password"]),
    ("TLS_CLIENT_AUTH", Value::AsItIs, &["ssl.client.auth"]),
    ("TLS_TYPE", Value::AsItIs, &["ssl.keystore.type", "ssl.truststore.type"]),
    ("TLS_TRUSTSTORE_FILE", Value::AsItIs, &["ssl.truststore.location"]),
    (
        "CERTIFICATE_PASSWORD",
        Value::AsItIs,
        &["ssl.key.password", "ssl.keystore.password", "ssl.truststore.password"],
    ),
];

/// The variables from which Bitnami's scripts create users, each with a well-known default
/// password.
const USERS: &[&str] = &[
    "CLIENT_USERS",
    "CLIENT_PASSWORDS",
    "INTER_BROKER_USER",
    "INTER_BROKER_PASSWORD",
    "CONTROLLER_USER",
    "CONTROLLER_PASSWORD",
];

/// The precedence of variables. Of two variables for one setting, the one with the later rank wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Alias,
    Named,
    Bitnami,
    /// With `SSL://` in `KAFKA_ADVERTISED_LISTENERS`, the images overwrite the named variables.
    Secrets,
}

/// The settings that a variable gives, or the error that stops the node from starting.
type Translation = Result<Vec<(String, String)>, String>;

/// Each variable with the settings that it gives, in rising order of precedence.
pub(super) fn settings<'a>(
    env: &'a [(String, String)],
    host: &dyn Host,
) -> impl Iterator<Item = (&'a str, Translation)> {
    let is_tls = |(name, value): &(String, String)| {
        name == "KAFKA_ADVERTISED_LISTENERS" && value.contains("SSL://")
    };
    let secrets = if env.iter().any(is_tls) { Rank::Secrets } else { Rank::Alias };
    let ranked = env.iter().filter_map(|(variable, value)| {
        let (rank, translation) = translation(variable, value.trim(), secrets, host)?;
        Some((rank, variable.as_str(), translation))
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|&(rank, variable, _)| (rank, variable));
    ranked.into_iter().map(|(_, variable, translation)| (variable, translation))
}

fn translation(
    variable: &str,
    value: &str,
    secrets: Rank,
    host: &dyn Host,
) -> Option<(Rank, Translation)> {
    let name = variable.strip_prefix("KAFKA_")?;
    let read = |path: &Path| match host.read(path) {
        Ok(bytes) => Ok(secret_text(&bytes).trim().to_string()),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    };
    if let Some((_, kind, keys)) = ALIASES.iter().find(|alias| alias.0 == name) {
        let path = Path::new(SECRETS).join(value);
        let (rank, value) = match kind {
            _ if value.is_empty() => return None,
            Value::AsItIs => (Rank::Alias, Ok(value.into())),
            Value::PathInSecrets => (secrets, Ok(path.display().to_string())),
            Value::FileInSecrets => (secrets, read(&path)),
        };
        let each = |value: String| keys.iter().map(|&key| (key.into(), value.clone())).collect();
        return Some((rank, value.map(each)));
    }
    // As in Bitnami's image, NAME_FILE names a file that holds the value of NAME.
    if let Some(stem) = variable.strip_suffix("_FILE").filter(|stem| is_known(stem)) {
        return match read(Path::new(value)) {
            _ if value.is_empty() => None,
            Ok(value) => translation(stem, &value, secrets, host),
            Err(problem) => Some((Rank::Alias, Err(problem))),
        };
    }
    if USERS.contains(&name) {
        let problem = "Penstock makes no users from variables. List users of PLAIN and this node's \
                       own credentials in sasl.jaas.config, and give users of SCRAM to `penstock storage \
                       format --add-scram`";
        return (!value.is_empty()).then(|| (Rank::Alias, Err(problem.into())));
    }
    let key = setting_key(variable, value)?;
    if let Some(rest) = name.strip_prefix("TLS_") {
        let translation = match rest.strip_suffix("_CLIENT_AUTH").map(str::to_lowercase) {
            Some(own) => Ok(vec![(format!("listener.name.{own}.ssl.client.auth"), value.into())]),
            None => Err("Penstock does not know it, and TLS may depend on it".into()),
        };
        return (!value.is_empty()).then_some((Rank::Alias, translation));
    }
    let rank = if variable.starts_with(BITNAMI_PREFIX) { Rank::Bitnami } else { Rank::Named };
    Some((rank, Ok(vec![(key, value.into())])))
}

fn is_known(variable: &str) -> bool {
    let mut names = ALIASES.iter().map(|alias| alias.0).chain(USERS.iter().copied());
    names.any(|name| variable.strip_prefix("KAFKA_") == Some(name))
        || setting_key(variable, "").is_some_and(|key| broker_table::find(&key).is_some())
}

/// The setting that a variable is named after, or `None` if the variable is not a setting.
pub(super) fn setting_key(variable: &str, value: &str) -> Option<String> {
    let name = variable.strip_prefix(BITNAMI_PREFIX).or(variable.strip_prefix("KAFKA_"))?;
    if is_for_the_launcher(name) || is_from_kubernetes(variable, value) {
        return None;
    }
    Some(name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
}

fn is_for_the_launcher(name: &str) -> bool {
    ["", "OPTS", "HOME", "VERSION", "DEBUG", "KRAFT_CLUSTER_ID"].contains(&name)
        || name.ends_with("_OPTS")
        || ["LOG4J", "TOOLS_LOG4J", "JMX_", "JVM_"].iter().any(|start| name.starts_with(start))
}

/// Whether Kubernetes set the variable, as it does for every service whose name starts with
/// `kafka`.
fn is_from_kubernetes(variable: &str, value: &str) -> bool {
    let starts_with_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    variable.ends_with("_SERVICE_HOST")
        || variable.contains("_SERVICE_PORT")
        || variable.split("_PORT_").skip(1).any(starts_with_number)
        || variable.ends_with("_PORT") && value.contains("://")
}
