//! Gives the page cache report to clients of the Kafka listeners, which need no `http.listener`.

use std::sync::Arc;
use std::time::Duration;

use penstock_broker::CacheReporter;
use penstock_core::ErrorCode;
use penstock_tuning::cache::Query;

use crate::http::scan::Scanner;

/// The share of a core that scans for these reports may use.
const MAX_CPU_PERCENT: u32 = 10;
/// How long a request waits for a scan, which is less than any request timeout of `penstock`.
const SCAN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct ScanReporter(pub Arc<Scanner>);

impl CacheReporter for ScanReporter {
    fn report(
        &self,
        query: &[u8],
        may_see: &dyn Fn(&str, &str) -> bool,
    ) -> Result<Vec<u8>, ErrorCode> {
        let query: Query = serde_json::from_slice(query).map_err(|_| ErrorCode::InvalidRequest)?;
        let scan = self.0.get_current(MAX_CPU_PERCENT, SCAN_TIMEOUT);
        let mut report = scan.ok_or(ErrorCode::RequestTimedOut)?.report.clone();
        report.hide_groups(may_see);
        report.narrow(query.topic.as_deref(), query.limit);
        Ok(serde_json::to_vec(&report).expect("a report has only plain fields"))
    }
}
