//! Starts what a secured node needs besides its listeners: the audit log, and the threads that keep
//! identity providers' keys fresh.

use anyhow::{Context, Result, anyhow};
use penstock_broker::Node;
use penstock_security::audit::AuditLog;
use penstock_security::oauth::TokenValidator;

pub(crate) fn start(node: &mut Node) -> Result<()> {
    let config = &node.config;
    if let Some(audit) = &config.security.audit {
        let dir = audit.dir.clone().unwrap_or_else(|| config.metadata_log_dir.join("audit"));
        let log = AuditLog::open(&dir, audit.max_bytes, config.node_id);
        let failure = || format!("cannot keep an audit log in {} (audit.log.dir)", dir.display());
        node.audit_log = Some(log.with_context(failure)?);
    }
    for (index, listener) in config.listeners.iter().enumerate() {
        let Some(oauth) = listener.security.sasl.as_ref().and_then(|it| it.oauth.as_ref()) else {
            continue;
        };
        let copy = format!("penstock.{}.jwks", listener.name.to_lowercase());
        let validator = TokenValidator::open(oauth, config.metadata_log_dir.join(copy))
            .map_err(|why| anyhow!("for the listener {}, {why}", listener.name))?;
        node.token_validators.insert(index, validator.clone());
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
