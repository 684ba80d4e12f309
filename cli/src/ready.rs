//! `penstock ready`: a health check for a container, which has no HTTP client of its own.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use penstock_config::DEFAULT_HTTP_LISTENER;
use penstock_core::Endpoint;

use crate::output::{print, printable};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REASON_BYTES: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The node's http.listener
    #[arg(long, value_name = "HOST:PORT", env = "KAFKA_HTTP_LISTENER")]
    #[arg(default_value = DEFAULT_HTTP_LISTENER)]
    http: String,
}

pub fn run(Args { http }: Args) -> Result<()> {
    let mut at = Endpoint::parse(http.trim())
        .with_context(|| format!("the node's http.listener must be HOST:PORT, not {http:?}"))?;
    if at.is_wildcard() {
        at.host = "localhost".into();
    }
    let agent = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let agent = agent.timeout_global(Some(TIMEOUT)).http_status_as_error(false).build().new_agent();
    let response = agent.get(format!("http://{at}/ready")).call();
    let mut response = response.with_context(|| format!("no node answers at {at}"))?;
    let reason = response.body_mut().with_config().limit(MAX_REASON_BYTES).read_to_string();
    let (status, reason) = (response.status(), printable(reason.unwrap_or_default().trim()));
    ensure!(status.is_success(), "{at} answers {status}: {reason}");
    print("The node is ready.")
}
