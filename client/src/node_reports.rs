//! Asks a broker for the report that consoles share, which Penstock adds to DescribeLogDirs.

use bytes::Bytes;
use kafka_protocol::messages::DescribeLogDirsRequest;
use penstock_core::protocol::NODE_REPORT_TAG;

use crate::{Connection, Result, check};

impl Connection {
    /// Returns the encoded report that `query` describes, or `None` if the broker has none or there is
    /// no query.
    pub fn node_report(&mut self, query: Option<Vec<u8>>) -> Result<Option<Bytes>> {
        let mut request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        request.unknown_tagged_fields.extend(query.map(|query| (NODE_REPORT_TAG, query.into())));
        let mut response = self.call(&request)?;
        check(response.error_code, None, format_args!("it gives no report"))?;
        Ok(response.unknown_tagged_fields.remove(&NODE_REPORT_TAG))
    }
}
