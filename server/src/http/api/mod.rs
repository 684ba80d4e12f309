//! The JSON that the console and `profile cache` read.

mod node;
mod records;
mod scan;
mod topics;

use std::collections::BTreeMap;
use std::str::FromStr;

use hyper::StatusCode;

pub(crate) use node::node;
pub(crate) use records::records;
pub(crate) use scan::{cache, groups};
pub(crate) use topics::{topic, topics};

pub(crate) struct HttpError(pub StatusCode, pub String);

type ApiResult = Result<String, HttpError>;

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
