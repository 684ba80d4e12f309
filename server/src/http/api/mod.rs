//! The JSON that the console and `profile cache` read.

mod cache;
mod cluster;
mod common;
mod groups;
mod links;
mod node;
mod records;
mod topics;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;

pub(crate) use cache::cache;
pub(crate) use cluster::{cluster, history};
pub(crate) use groups::groups;
pub(crate) use links::links;
pub(crate) use node::node;
pub(crate) use records::{download, record, records};
pub(crate) use topics::{topic, topics};

pub(crate) use crate::http::HttpError;
use crate::http::Monitor;
use crate::http::scan::Scan;

const SCAN_TIMEOUT: Duration = Duration::from_secs(8);

type ApiResult = Result<String, HttpError>;

fn latest_scan(monitor: &Monitor, max_cpu_percent: u32) -> Result<Arc<Scan>, HttpError> {
    let why = "the node's first scan is still under way; ask again";
    let scan = monitor.scanner.get(max_cpu_percent, SCAN_TIMEOUT);
    scan.ok_or(HttpError(StatusCode::SERVICE_UNAVAILABLE, why.into()))
}

pub(crate) struct Query(BTreeMap<String, String>);

impl Query {
    pub fn parse(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    fn text(&self, name: &str) -> Result<&str, HttpError> {
        let missing = || HttpError(StatusCode::BAD_REQUEST, format!("the query needs a {name}"));
        self.0.get(name).map(String::as_str).ok_or_else(missing)
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, HttpError> {
        let bad = |_| {
            HttpError(StatusCode::BAD_REQUEST, format!("{name} must be a whole number in range"))
        };
        self.0.get(name).map(|text| text.parse().map_err(bad)).transpose()
    }
}
