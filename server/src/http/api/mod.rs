//! The JSON that the console and `profile cache` read.

mod node;
mod records;
mod surveyed;
mod topics;

use std::collections::BTreeMap;
use std::str::FromStr;

use hyper::StatusCode;

pub(crate) use node::node;
pub(crate) use records::records;
pub(crate) use surveyed::{cache, groups};
pub(crate) use topics::{topic, topics};

pub(crate) struct Refusal(pub StatusCode, pub String);

type Answer = Result<String, Refusal>;

pub(crate) struct Query(BTreeMap<String, String>);

impl Query {
    pub fn parse(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    fn text(&self, name: &str) -> Result<&str, Refusal> {
        let missing = || Refusal(StatusCode::BAD_REQUEST, format!("the query needs a {name}"));
        self.0.get(name).map(String::as_str).ok_or_else(missing)
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let bad =
            |_| Refusal(StatusCode::BAD_REQUEST, format!("{name} must be a whole number in range"));
        self.0.get(name).map(|text| text.parse().map_err(bad)).transpose()
    }
}
