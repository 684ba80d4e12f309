//! Gives this node's reports to clients of the Kafka listeners, which need no `http.listener`.

use std::sync::Arc;
use std::time::Duration;

use penstock_broker::Reporter;
use penstock_core::ErrorCode;
use penstock_tuning::cache::Query;

use crate::http::cluster::Sampler;
use crate::http::scan::{MONITORING_CPU_PERCENT, PROFILE_CPU_PERCENT, Scanner};

/// How long a request waits for a scan, which is less than any request timeout of `penstock`.
const SCAN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct NodeReporter {
    pub scanner: Arc<Scanner>,
    pub sampler: Arc<Sampler>,
}

impl Reporter for NodeReporter {
    fn cache_report(
        &self,
        query: &[u8],
        may_see: &dyn Fn(&str, &str) -> bool,
    ) -> Result<Vec<u8>, ErrorCode> {
        let query: Query = serde_json::from_slice(query).map_err(|_| ErrorCode::InvalidRequest)?;
        let scan = match query.is_repeated {
            true => self.scanner.get(MONITORING_CPU_PERCENT, SCAN_TIMEOUT),
            false => self.scanner.get_current(PROFILE_CPU_PERCENT, SCAN_TIMEOUT),
        };
        let scan = scan.ok_or(ErrorCode::RequestTimedOut)?;
        let report = scan.report_for(may_see, query.topic.as_deref(), query.limit);
        Ok(serde_json::to_vec(&report).expect("a report has only plain fields"))
    }

    fn node_report(&self, query: &[u8]) -> Result<Vec<u8>, ErrorCode> {
        let query = serde_json::from_slice(query).map_err(|_| ErrorCode::InvalidRequest)?;
        Ok(serde_json::to_vec(&self.sampler.report(query)).expect("a report has only plain fields"))
    }
}
