//! The API versions that a broker and this client have in common.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use kafka_protocol::protocol::Request;

/// A broker's range of versions for each API key.
#[derive(Clone, Default)]
pub struct Versions(HashMap<i16, RangeInclusive<i16>>);

/// The versions of a request that this crate supports. Later versions name topics by id, batch
/// their keys, or belong to transactions v2, which a caller asks for by version.
fn supported<R: Request>() -> RangeInclusive<i16> {
    match ApiKey::try_from(R::KEY) {
        Ok(ApiKey::Produce | ApiKey::Fetch) => R::VERSIONS.min..=12,
        Ok(ApiKey::Metadata) => 4..=12,
        Ok(ApiKey::DeleteTopics) => 1..=5,
        Ok(ApiKey::FindCoordinator | ApiKey::AddPartitionsToTxn | ApiKey::EndTxn) => 0..=3,
        Ok(ApiKey::OffsetCommit) => R::VERSIONS.min..=9,
        Ok(ApiKey::OffsetFetch) => 2..=7,
        Ok(ApiKey::LeaveGroup) => 0..=2,
        Ok(ApiKey::ListConfigResources) => 1..=1,
        _ => R::VERSIONS.min..=R::VERSIONS.max,
    }
}

pub fn api_name<R: Request>() -> String {
    ApiKey::try_from(R::KEY).map_or(format!("API {}", R::KEY), |key| format!("{key:?}"))
}

impl Versions {
    pub(super) fn of(response: &ApiVersionsResponse) -> Self {
        let apis = response.api_keys.iter();
        Self(apis.map(|api| (api.api_key, api.min_version..=api.max_version)).collect())
    }

    pub(super) fn has<R: Request>(&self, version: i16) -> bool {
        self.0.get(&R::KEY).is_some_and(|theirs| theirs.contains(&version))
    }

    /// The newest version of a request that both sides support.
    pub fn newest<R: Request>(&self) -> Option<i16> {
        let theirs = self.0.get(&R::KEY)?;
        supported::<R>().rfind(|version| theirs.contains(version))
    }
}
