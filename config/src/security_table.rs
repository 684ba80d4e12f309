//! The settings of TLS, logins, ACLs and limits by address.

use super::setting::Effect::Works;
use super::setting::Kind::{self, Bool, Int, List, Long, OneOf, Secret, Shaped, Text};
use super::setting::{INT, LONG, NO_PLUGINS, Setting, row};
use super::syntax::parse_address_limits;

const AUTHORIZERS: &[&str] = &[
    "",
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "kafka.security.authorizer.AclAuthorizer",
];
const AUTHORIZER: Kind =
    Shaped("org.apache.kafka.metadata.authorizer.StandardAuthorizer", |text| {
        AUTHORIZERS.contains(&text)
    });
const ADDRESS_LIMITS: Kind =
    Shaped("a list of HOST:COUNT", |text| parse_address_limits(text).is_some());
const STORE_TYPE: Kind =
    Shaped("PEM, PKCS12 or JKS", |text| ["PEM", "PKCS12", "JKS"].contains(&&*text.to_uppercase()));

/// These may also be set for one listener, as `listener.name.NAME.SETTING`.
#[rustfmt::skip]
pub(super) static BY_LISTENER: &[Setting] = &[
    row(Works, "ssl.keystore.location", Text, "",
        "A PEM, PKCS#12 or JKS file with this node's key and certificates. It is read again when it changes."),
    row(Works, "ssl.keystore.type", STORE_TYPE, "", "The file's contents decide, whatever this says."),
    row(Works, "ssl.keystore.password", Secret, "", "The password of a PKCS#12 or JKS key store."),
    row(Works, "ssl.key.password", Secret, "", "The password of an encrypted PEM key, or of a JKS key if it is not the store's."),
    row(Works, "ssl.keystore.key", Secret, "", "The key as PEM text, in place of a file."),
    row(Works, "ssl.keystore.certificate.chain", Secret, "", "That key's certificates, as PEM text."),
    row(Works, "ssl.certificate.location", Text, "", "A PEM file of this node's certificates, in place of a key store. The name is librdkafka's."),
    row(Works, "ssl.key.location", Text, "", "A PEM file of the key, if it is apart from its certificates. The name is librdkafka's."),
    row(Works, "ssl.ca.location", Text, "", "librdkafka's name for ssl.truststore.location."),
    row(Works, "ssl.truststore.location", Text, "",
        "A PEM, PKCS#12 or JKS file of trusted certificates; by default the system's. It is read again when it changes."),
    row(Works, "ssl.truststore.type", STORE_TYPE, "", "The file's contents decide, whatever this says."),
    row(Works, "ssl.truststore.password", Secret, "", "The password of a PKCS#12 or JKS trust store."),
    row(Works, "ssl.truststore.certificates", Secret, "", "Trusted certificates as PEM text, in place of a file."),
    row(Works, "ssl.client.auth", OneOf(&["none", "requested", "required"]), "none",
        "Whether clients show a certificate. A SASL_SSL listener heeds it only under its own prefix."),
    row(Works, "ssl.principal.mapping.rules", Text, "DEFAULT", "How a certificate's subject becomes a user name."),
    row(Works, "ssl.enabled.protocols", List, "TLSv1.2,TLSv1.3", "The versions of TLS. Older ones are never spoken."),
    row(Works, "ssl.cipher.suites", List, "", "The cipher suites, by their standard names; by default all that are supported."),
    row(Works, "ssl.endpoint.identification.algorithm", Shaped("https, or empty", |text| {
        text.is_empty() || text.eq_ignore_ascii_case("https")
    }), "https", "If empty, another node's certificate need not name its host."),
    row(Works, "sasl.enabled.mechanisms", List, "SCRAM-SHA-256,SCRAM-SHA-512",
        "The ways to log in, from PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512."),
    row(Works, "sasl.jaas.config", Secret, "",
        "This node's own username and password, and for PLAIN further users as user_NAME."),
    row(Works, "connections.max.reauth.ms", Long(0, LONG), "0", "How long a login lasts; 0 is no limit. If mechanisms have their own, the shortest holds."),
];

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Works, "config.providers", List, "",
        "The providers that fill in placeholders, each with its config.providers.NAME.class."),
    row(Works, "sasl.mechanism.inter.broker.protocol", Text, "",
        "How this node logs in to brokers; by default the first that their listener enables."),
    row(Works, "sasl.mechanism.controller.protocol", Text, "", "The same, for controllers."),
    row(Works, "sasl.server.max.receive.size", Int(1024, INT), "16384",
        "The largest request before a login."),
    row(Works, "authentication.timeout.ms", Int(1, INT), "10000",
        "How long a connection has for its TLS handshake and its login. Penstock only."),
    row(Works, "connection.failed.authentication.delay.ms", Int(0, INT), "100",
        "The pause before a failed login is answered."),
    row(Works, "authorizer.class.name", AUTHORIZER, "", "Turns on ACLs."),
    row(Works, "super.users", Text, "", "The principals that no ACL stops, separated by semicolons."),
    row(Works, "allow.everyone.if.no.acl.found", Bool, "false", "Whether a resource that no ACL covers is open to all."),
    row(Works, "max.connections.per.ip", Int(0, INT), "2147483647",
        "The most client connections from one address.").live(),
    row(Works, "max.connections.per.ip.overrides", ADDRESS_LIMITS, "", "That limit, for the addresses listed. A host name is looked up at start.").live(),
    row(Works, "http.console.enable", Bool, "",
        "Whether the console is served; by default only without authentication and ACLs. Penstock only."),

    row(NO_PLUGINS, "principal.builder.class", Text,
        "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder", "A class that names users."),
    row(NO_PLUGINS, "sasl.server.callback.handler.class", Text, "", "A class that checks passwords."),
    row(NO_PLUGINS, "ssl.engine.factory.class", Text,
        "org.apache.kafka.common.security.ssl.DefaultSslEngineFactory", "A class that sets up TLS."),
    row(NO_PLUGINS, "ssl.trustmanager.algorithm", Text, "PKIX", "A class that checks certificates. SunX509 counts as the default."),
    row(NO_PLUGINS, "security.providers", Text, "", "Classes that add algorithms."),
    row(NO_PLUGINS, "client.quota.callback.class", Text, "", "A class that sets quotas."),
];

/// A node is more open without one of these than with it.
const GUARDS: &[&str] = &[
    "authorizer.class.name",
    "connections.max.reauth.ms",
    "listener.security.protocol.map",
    "sasl.enabled.mechanisms",
    "security.inter.broker.protocol",
    "ssl.cipher.suites",
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.principal.mapping.rules",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
];

/// The guarding setting that an unknown key was meant to be. `name` is the key without its
/// listener's prefix.
pub(super) fn misspelled(key: &str, name: &str) -> Option<String> {
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
    let (key, name) = (letters(key), letters(name));
    GUARDS.iter().find_map(|guard| {
        let right = letters(guard);
        let is_cut_short = right.starts_with(&name) && name.len() + 4 >= right.len();
        let is_near =
            name.len().abs_diff(right.len()) <= 2 && strsim::osa_distance(&name, &right) <= 2;
        if is_near || is_cut_short || name.starts_with(&right) {
            return Some(guard.to_string());
        }
        (key.starts_with("listener") && key.ends_with(&right))
            .then(|| format!("listener.name.NAME.{guard}"))
    })
}
