//! When a broker retries, and when it replaces a connection to another broker.

use penstock_config::NodeConfig;
use penstock_core::Millis;

/// How long to wait after this many failures in a row. The first waits are short, because in a
/// failover most failures only mean that the other node learns of the new leader a moment later.
pub fn backoff_ms(failures: u32, config: &NodeConfig) -> Millis {
    (2u64 << failures.min(20)).min(config.replica_fetch_backoff_ms).max(1)
}

/// When a connection that is new at `now_ms` should be replaced, before its SASL session expires.
/// The session's length is taken from this node's own inter-broker listener.
pub fn renewal_ms(config: &NodeConfig, now_ms: Millis) -> Millis {
    let sasl = config.listener_for_brokers().and_then(|listener| listener.security.sasl.as_ref());
    sasl.and_then(|sasl| sasl.session_ms).map_or(Millis::MAX, |ms| now_ms + ms / 2)
}
