//! The `-D` flags of Kafka's JVM that affect security. Each either takes effect or stops the node
//! from starting.

use std::path::Path;

use penstock_core::access::Mechanism;

use super::properties::decode;
use super::providers::Providers;
use super::syntax::{MAP, named_listeners, parse_protocol_map};
use super::{Host, NodeConfig, Overrides, jaas};

/// The variables whose flags reach Kafka's JVM, in rising order of precedence.
const VARIABLES: [&str; 3] = ["JAVA_TOOL_OPTIONS", "KAFKA_OPTS", "EXTRA_ARGS"];
const JAAS_FILE: &str = "java.security.auth.login.config";

/// Each flag's variable, name and value.
fn flags(env: &[(String, String)]) -> impl Iterator<Item = (&str, &str, &str)> {
    let given = VARIABLES.into_iter().filter_map(|name| env.iter().find(|it| it.0 == name));
    given.flat_map(|(variable, words)| {
        words.split_whitespace().filter_map(move |word| {
            let (name, value) =
                word.trim_matches(['"', '\'']).strip_prefix("-D")?.split_once('=')?;
            Some((variable.as_str(), name, value.trim_matches(['"', '\''])))
        })
    })
}

/// Gives each SASL listener the JAAS file's entry for each mechanism that has no entry of its own.
pub(super) fn add_jaas_file(
    values: &mut Overrides,
    env: &[(String, String)],
    host: &dyn Host,
) -> Result<(), String> {
    let map = values.get(MAP).and_then(|map| parse_protocol_map(map)).unwrap_or_default();
    let mut listeners = named_listeners(values);
    listeners.retain(|name| map.get(name).unwrap_or(name).starts_with("SASL"));
    let flag = flags(env).filter(|flag| flag.1 == JAAS_FILE).last();
    let Some((variable, _, path)) = flag.filter(|_| !listeners.is_empty()) else { return Ok(()) };
    // A second `=` tells Java to read no other file, and Java takes a URL as well.
    let path = path.trim_start_matches('=').trim_start_matches("file:");
    let about = |problem: &dyn std::fmt::Display| {
        format!("variable {variable}: cannot use the JAAS file {path}: {problem}")
    };
    let text = decode(&host.read(Path::new(path)).map_err(|error| about(&error))?);
    let sections = jaas::sections(&text).map_err(|why| about(&why))?;
    let no_providers = Providers::new(&Overrides::new(), env, host).expect("none is declared");
    for listener in listeners.iter().map(|name| name.to_lowercase()) {
        let own = sections.get(&format!("{listener}.KafkaServer"));
        let entries = own.or(sections.get("KafkaServer")).map_or(&[][..], Vec::as_slice);
        for mechanism in Mechanism::ALL {
            let module = jaas::module_for(mechanism);
            let Some(entry) = entries.iter().find(|it| it.module == module) else { continue };
            if no_providers.resolve(&entry.to_setting(), true).is_err() {
                return Err(about(&"it has a ${...}, and Penstock has no Java system properties"));
            }
            let mechanism = mechanism.name().to_lowercase();
            let key = format!("listener.name.{listener}.{mechanism}.sasl.jaas.config");
            values.entry(key).or_insert_with(|| entry.to_setting());
        }
    }
    Ok(())
}

/// Rejects a flag that would restrict which TLS peers are accepted, since Penstock cannot enforce
/// it.
pub(super) fn check_tls(config: &NodeConfig, env: &[(String, String)]) -> Result<(), String> {
    let outgoing = [&config.security.to_brokers.tls, &config.security.to_controllers.1.tls];
    let incoming = config.listeners.iter().map(|listener| &listener.security.tls);
    let has_tls = incoming.chain(outgoing).any(Option::is_some);
    let trusts_the_system = outgoing.into_iter().flatten().any(|tls| !tls.truststore.is_set());
    for (variable, name, value) in flags(env).filter(|_| has_tls) {
        let fix = match name {
            "javax.net.ssl.trustStore" if trusts_the_system => "set ssl.truststore.location",
            "com.sun.net.ssl.checkRevocation" if value.eq_ignore_ascii_case("true") => {
                "deny revoked users with ACLs"
            }
            "java.security.properties"
            | "jdk.tls.server.protocols"
            | "jdk.tls.server.cipherSuites" => "set ssl.enabled.protocols and ssl.cipher.suites",
            _ => continue,
        };
        return Err(format!(
            "variable {variable}: Penstock cannot enforce -D{name}. Remove it, and {fix}"
        ));
    }
    Ok(())
}
