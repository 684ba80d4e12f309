//! Starts what a secured node needs besides its listeners: the audit log, and the threads that keep
//! identity providers' keys fresh.

use anyhow::{Context, Result, anyhow};
use penstock_broker::Node;
use penstock_security::audit::AuditLog;
use penstock_security::oauth::TokenValidator;

/// Gives the node its audit log and token validators, and writes nothing.
pub(crate) fn prepare(node: &mut Node) -> Result<()> {
    let config = &node.config;
    node.audit_log = config.security.audit.as_ref().map(|_| AuditLog::new(config.node_id));
    for (index, listener) in config.listeners.iter().enumerate() {
        let Some(oauth) = listener.security.sasl.as_ref().and_then(|it| it.oauth.as_ref()) else {
            continue;
        };
        let copy = format!("penstock.{}.jwks", listener.name.to_lowercase());
        let validator = TokenValidator::open(oauth, config.metadata_log_dir.join(copy))
            .map_err(|why| anyhow!("for the listener {}, {why}", listener.name))?;
        node.token_validators.insert(index, validator);
    }
    Ok(())
}

/// Starts the threads that write to the data directory, which must be one that this release accepts.
pub(crate) fn start(node: &Node) -> Result<()> {
    if let Some((log, audit)) = node.audit_log.as_ref().zip(node.config.security.audit.as_ref()) {
        let dir = audit.dir.clone().unwrap_or_else(|| node.config.metadata_log_dir.join("audit"));
        let failure = || format!("cannot keep an audit log in {} (audit.log.dir)", dir.display());
        log.start(&dir, audit.max_bytes).with_context(failure)?;
    }
    for validator in node.token_validators.values() {
        let validator = validator.clone();
        let refresh = move || {
            loop {
                std::thread::sleep(validator.refresh());
            }
        };
        std::thread::Builder::new()
            .name("jwks".into())
            .spawn(refresh)
            .context("cannot start a thread")?;
    }
    Ok(())
}
