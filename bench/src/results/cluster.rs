//! What a run records of its brokers and of its connections to them. The field names are `--json`
//! keys, and never change.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use penstock_client::{Client, Resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterInfo {
    pub bootstrap: Vec<String>,
    pub brokers: usize,
    /// Whether the run started the brokers itself.
    pub is_own: bool,
    pub overrides: BTreeMap<String, String>,
    pub pids: Vec<i32>,
    pub cpus: Vec<usize>,
    /// Whether the run started the brokers with their data on tmpfs.
    pub is_on_tmpfs: bool,
    /// Where the brokers that the run started kept their data.
    pub data_dir: Option<PathBuf>,
    pub security: Option<Security>,
    /// Every setting of the run's topics, with what they inherit from the brokers. `None` if the
    /// brokers did not describe them.
    pub topic_settings: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Security {
    /// Kafka's `security.protocol`.
    pub protocol: String,
    /// The cipher suite that was negotiated, whose name begins with `TLS13` under TLS 1.3.
    pub tls_cipher_suite: Option<String>,
    pub has_client_certificate: bool,
    pub sasl_mechanism: Option<String>,
    pub sasl_user: Option<String>,
}

impl ClusterInfo {
    /// Adds what the brokers say about one of the run's topics and about a new connection.
    pub(crate) fn ask(&mut self, client: &mut Client, topic: &str) {
        let configs = client.configs(Resource::Topic(topic)).ok();
        self.topic_settings = configs
            .map(|all| all.into_iter().filter_map(|it| Some((it.name, it.value?))).collect());
        let brokers = client.metadata(Some(&[])).map(|it| it.brokers).unwrap_or_default();
        let dialer = client.dialer();
        let tls_cipher_suite = brokers.iter().filter(|_| dialer.has_tls()).find_map(|broker| {
            let address = &broker.address;
            let secured = penstock_client::dial(address, &address.host, dialer, client.timeout());
            Some(format!("{:?}", secured.ok()?.channel.tls?.negotiated_cipher_suite()?.suite()))
        });
        let transport = if dialer.has_tls() { "SSL" } else { "PLAINTEXT" };
        self.security = Some(Security {
            protocol: format!("{}{transport}", if dialer.has_sasl() { "SASL_" } else { "" }),
            tls_cipher_suite,
            has_client_certificate: dialer.has_client_certificate(),
            sasl_mechanism: dialer.credentials().map(|it| it.mechanism.name().into()),
            sasl_user: dialer.credentials().map(|it| it.user.clone()),
        });
    }
}

impl fmt::Display for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let login = self.sasl_mechanism.as_ref().zip(self.sasl_user.as_ref());
        let parts = [
            Some(self.protocol.clone()),
            self.tls_cipher_suite.clone(),
            self.has_client_certificate.then(|| "a client certificate".into()),
            login.map(|(mechanism, user)| format!("{mechanism} as {user}")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
