//! The settings of TLS, SASL authentication, ACLs and per-address connection limits.

use super::setting::Effect::Supported;
use super::setting::Kind::{self, Bool, Custom, Int, List, Long, OneOf, Secret, Text};
use super::setting::{INT, LONG, NO_PLUGINS, Setting, row};
use super::syntax::parse_address_limits;

const STANDARD_AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const AUTHORIZERS: &[&str] = &["", STANDARD_AUTHORIZER, "kafka.security.authorizer.AclAuthorizer"];
const AUTHORIZER: Kind = Custom(STANDARD_AUTHORIZER, |text| AUTHORIZERS.contains(&text));
const ADDRESS_LIMITS: Kind =
    Custom("a list of HOST:COUNT", |text| parse_address_limits(text).is_some());
const STORE_TYPE: Kind =
    Custom("PEM, PKCS12 or JKS", |text| ["PEM", "PKCS12", "JKS"].contains(&&*text.to_uppercase()));

/// The settings that may also be set for one listener, as `listener.name.NAME.SETTING`.
#[rustfmt::skip]
pub(super) static BY_LISTENER: &[Setting] = &[
    row(Supported, "ssl.keystore.location", Text, "",
        "A PEM, PKCS#12 or JKS file with this node's key and certificates. It is read again when it changes."),
    row(Supported, "ssl.keystore.type", STORE_TYPE, "", "Ignored: the format is detected from the file's contents."),
    row(Supported, "ssl.keystore.password", Secret, "", "The password of a PKCS#12 or JKS key store."),
    row(Supported, "ssl.key.password", Secret, "", "The password of an encrypted PEM key, or of a JKS key if it is not the store's."),
    row(Supported, "ssl.keystore.key", Secret, "", "The key as PEM text, in place of a file."),
    row(Supported, "ssl.keystore.certificate.chain", Secret, "", "The certificate chain of ssl.keystore.key, as PEM text."),
    row(Supported, "ssl.certificate.location", Text, "", "A PEM file of this node's certificates, in place of a key store. The name is librdkafka's."),
    row(Supported, "ssl.key.location", Text, "", "A PEM file of the key, if it is apart from its certificates. The name is librdkafka's."),
    row(Supported, "ssl.ca.location", Text, "", "librdkafka's name for ssl.truststore.location."),
    row(Supported, "ssl.truststore.location", Text, "",
        "A PEM, PKCS#12 or JKS file of trusted certificates; by default the system's. It is read again when it changes."),
    row(Supported, "ssl.truststore.type", STORE_TYPE, "", "Ignored: the format is detected from the file's contents."),
    row(Supported, "ssl.truststore.password", Secret, "", "The password of a PKCS#12 or JKS trust store."),
    row(Supported, "ssl.truststore.certificates", Secret, "", "Trusted certificates as PEM text, in place of a file."),
    row(Supported, "ssl.client.auth", OneOf(&["none", "requested", "required"]), "none",
        "Whether clients present a certificate, for mutual TLS (mTLS). A SASL_SSL listener uses it only under its own prefix."),
    row(Supported, "ssl.principal.mapping.rules", Text, "DEFAULT", "How a client certificate's subject becomes a principal."),
    row(Supported, "ssl.enabled.protocols", List, "TLSv1.2,TLSv1.3", "The enabled TLS versions. Versions before 1.2 are not supported."),
    row(Supported, "ssl.cipher.suites", List, "", "The cipher suites, by their standard names; by default all that are supported."),
    row(Supported, "ssl.endpoint.identification.algorithm", Custom("https, or empty", |text| {
        text.is_empty() || text.eq_ignore_ascii_case("https")
    }), "https", "If empty, another node's certificate need not name its host."),
    row(Supported, "sasl.enabled.mechanisms", List, "SCRAM-SHA-256,SCRAM-SHA-512",
        "The enabled SASL mechanisms, from PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER."),
    row(Supported, "sasl.jaas.config", Secret, "",
        "This node's own username and password, and for PLAIN further users as user_NAME."),
    row(Supported, "connections.max.reauth.ms", Long(0, LONG), "0", "How long a SASL session lasts before the client must re-authenticate; 0 is no limit. If mechanisms have their own values, the shortest applies."),
];

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "config.providers", List, "",
        "The providers that fill in placeholders, each with its config.providers.NAME.class."),
    row(Supported, "sasl.mechanism.inter.broker.protocol", Text, "",
        "The SASL mechanism for connections to brokers; by default the first that their listener enables, with OAUTHBEARER last."),
    row(Supported, "sasl.mechanism.controller.protocol", Text, "", "The SASL mechanism for connections to controllers, with the same default."),
    row(Supported, "sasl.server.max.receive.size", Int(1024, INT), "16384",
        "The largest request accepted before authentication."),
    row(Supported, "authentication.timeout.ms", Int(1, INT), "10000",
        "How long a connection has for its TLS handshake and SASL authentication. Penstock only."),
    row(Supported, "connection.failed.authentication.delay.ms", Int(0, INT), "100",
        "The delay before the response to a failed authentication."),
    row(Supported, "authorizer.class.name", AUTHORIZER, "", "Turns on ACLs."),
    row(Supported, "super.users", Text, "", "The principals that bypass ACLs, separated by semicolons."),
    row(Supported, "allow.everyone.if.no.acl.found", Bool, "false", "Whether a resource that no ACL covers is open to all."),
    row(Supported, "max.connections.per.ip", Int(0, INT), "2147483647",
        "The most client connections from one address.").dynamic(),
    row(Supported, "max.connections.per.ip.overrides", ADDRESS_LIMITS, "", "Overrides max.connections.per.ip for the addresses listed. A host name is looked up at start.").dynamic(),
    row(Supported, "audit.log.enable", Bool, "",
        "Whether the node keeps an audit log; by default if it has authentication or ACLs. Penstock only."),
    row(Supported, "audit.log.dir", Text, "", "The audit log's directory; by default audit in the metadata directory. Penstock only."),
    row(Supported, "audit.log.max.bytes", Long(1 << 16, LONG), "268435456",
        "The most that the audit log's files take together. The oldest lines are deleted. Penstock only."),
    row(Supported, "http.console.enable", Bool, "",
        "Whether http.listener serves the console; by default only without authentication and ACLs. Penstock only."),

    row(NO_PLUGINS, "principal.builder.class", Text,
        "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder", "A class that builds principals."),
    row(NO_PLUGINS, "ssl.engine.factory.class", Text,
        "org.apache.kafka.common.security.ssl.DefaultSslEngineFactory", "A class that sets up TLS."),
    row(NO_PLUGINS, "ssl.trustmanager.algorithm", Text, "PKIX", "A class that checks certificates. SunX509 counts as the default."),
    row(NO_PLUGINS, "security.providers", Text, "", "Classes that add algorithms."),
    row(NO_PLUGINS, "client.quota.callback.class", Text, "", "A class that sets quotas."),
];

/// Whether a setting may also be set for one listener.
pub(super) fn is_by_listener(name: &str) -> bool {
    BY_LISTENER.iter().chain(super::oauth::SETTINGS).any(|setting| setting.name == name)
}

/// The settings whose absence makes a node less secure, so that a misspelling must not be ignored.
const SECURITY_CRITICAL: &[&str] = &[
    "authorizer.class.name",
    "connections.max.reauth.ms",
    "listener.security.protocol.map",
    "sasl.enabled.mechanisms",
    "sasl.oauthbearer.expected.audience",
    "sasl.oauthbearer.expected.issuer",
    "security.inter.broker.protocol",
    "ssl.cipher.suites",
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.principal.mapping.rules",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
];

/// The security-critical setting that an unknown key was probably meant to be. `name` is the key
/// without its listener prefix.
pub(super) fn misspelled(key: &str, name: &str) -> Option<String> {
    let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
    let (key, name) = (letters(key), letters(name));
    SECURITY_CRITICAL.iter().find_map(|guard| {
        let right = letters(guard);
        let is_truncated = right.starts_with(&name) && name.len() + 4 >= right.len();
        let is_near =
            name.len().abs_diff(right.len()) <= 2 && strsim::osa_distance(&name, &right) <= 2;
        if is_near || is_truncated || name.starts_with(&right) {
            return Some(guard.to_string());
        }
        (key.starts_with("listener") && key.ends_with(&right))
            .then(|| format!("listener.name.NAME.{guard}"))
    })
}
