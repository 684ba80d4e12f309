//! Asks brokers for their page cache reports, which Penstock adds to DescribeLogDirs.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError::RequestTimedOut;
use kafka_protocol::messages::DescribeLogDirsRequest;
use penstock_core::NodeId;
use penstock_core::protocol::CACHE_REPORT_TAG;

use crate::{Client, Error, Result, check};

impl Client {
    /// Asks one broker, or all at once, for the encoded report that `query` describes. A broker that
    /// is registered and down has an error.
    pub fn cache_reports(
        &mut self,
        only: Option<NodeId>,
        query: Vec<u8>,
    ) -> Result<BTreeMap<NodeId, Result<Bytes>>> {
        let cluster = self.metadata(Some(&[]))?;
        let mut brokers: Vec<_> = self.known_brokers(&cluster).into_keys().collect();
        if let Some(id) = only.filter(|id| !brokers.contains(id)) {
            let ids = Vec::from_iter(brokers.iter().map(NodeId::to_string)).join(", ");
            return Err(Error::Invalid(format!("there is no broker {id}: choose among {ids}")));
        }
        brokers.retain(|id| only.is_none_or(|only| *id == only));
        let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        let request = request.with_unknown_tagged_field(CACHE_REPORT_TAG, query.into());
        Ok(self.in_parallel(brokers, |client, broker| client.cache_report(broker, &request)))
    }

    fn cache_report(&mut self, broker: NodeId, request: &DescribeLogDirsRequest) -> Result<Bytes> {
        let began = Instant::now();
        let mut response = self.call(broker, request)?;
        // A broker answers so after it has waited for a scan, which goes on meanwhile.
        while response.error_code == RequestTimedOut.code() && began.elapsed() < self.timeout() {
            response = self.call(broker, request)?;
        }
        check(response.error_code, None, format_args!("cannot profile broker {broker}"))?;
        response.unknown_tagged_fields.remove(&CACHE_REPORT_TAG).ok_or_else(|| {
            Error::Invalid(format!(
                "broker {broker} has no cache report, so it is Kafka or an older Penstock. Run \
                 `penstock profile cache DIR` on its host, with one of its log.dirs"
            ))
        })
    }
}
