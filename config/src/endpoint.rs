//! The lists of endpoints that settings hold.

use penstock_core::{Endpoint, NodeId};

use super::setting::items;

fn parse_remote(text: &str) -> Option<Endpoint> {
    Endpoint::parse(text).filter(|endpoint| !endpoint.host.is_empty())
}

pub(super) fn parse_endpoints(text: &str) -> Option<Vec<Endpoint>> {
    // A listener's name in front is a common habit, and harmless.
    items(text).map(|item| parse_remote(item.rsplit("://").next()?)).collect()
}

/// Reads `ID@HOST:PORT,...`, in order of id.
pub fn parse_voters(text: &str) -> Option<Vec<(NodeId, Endpoint)>> {
    let voter = |item: &str| {
        let (id, endpoint) = item.split_once('@')?;
        Some((NodeId(id.parse().ok().filter(|&id| id >= 0)?), parse_remote(endpoint)?))
    };
    let mut voters = items(text).map(voter).collect::<Option<Vec<_>>>()?;
    voters.sort();
    voters.windows(2).all(|pair| pair[0].0 != pair[1].0).then_some(voters)
}
