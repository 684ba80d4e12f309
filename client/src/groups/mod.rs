//! Consumer groups of either protocol, and share groups: finding their coordinators, listing and deleting them.

mod all_offsets;
mod describe;
mod lag;
mod offsets;
mod reset;
mod share;

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DeleteGroupsRequest, FindCoordinatorRequest, ListGroupsRequest};
use penstock_core::NodeId;

use crate::{Client, Error, Result, check, sole_result, text};
pub use all_offsets::{AllOffsets, GroupOffsets};
pub use describe::{Group, Member, Protocol};
pub use lag::{Lag, PartitionLag};
pub use reset::{Reset, Target};

impl Client {
    /// Lists all groups. Every broker is asked, since each knows only the groups that it
    /// coordinates.
    pub fn group_ids(&mut self) -> Result<BTreeSet<String>> {
        self.retry(|client| {
            let mut ids = BTreeSet::new();
            for broker in client.refresh(Some(&[]))?.brokers {
                let response = client.call(broker.id, &ListGroupsRequest::default())?;
                let subject = format_args!("cannot list the groups of broker {}", broker.id);
                check(response.error_code, None, subject)?;
                ids.extend(response.groups.iter().map(|group| group.group_id.to_string()));
            }
            Ok(ids)
        })
    }

    /// Deletes a group that has no members, with its offsets.
    pub fn delete_group(&mut self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        let deleted = self.retry_change(Some(ResponseError::GroupIdNotFound), |client| {
            let coordinator = client.coordinator(group)?;
            let result = sole_result(client.call(coordinator, &request)?.results, group)?;
            check(result.error_code, None, format_args!("cannot delete group {group}"))
        });
        deleted.map_err(|error| match error.code() {
            Some(ResponseError::GroupIdNotFound) => Error::NoSuchGroup(group.into()),
            Some(ResponseError::NonEmptyGroup) => Error::GroupIsLive(group.into()),
            _ => error,
        })
    }

    pub fn group(&mut self, id: &str) -> Result<Group> {
        let mut group = self.retry(|client| {
            let coordinator = client.coordinator(id)?;
            client.group_at(coordinator, id)
        })?;
        group.members.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(group)
    }

    /// Describes a group at a given coordinator, without retries.
    fn group_at(&mut self, coordinator: NodeId, id: &str) -> Result<Group> {
        for describe in [Self::consumer_group, Self::classic_group, Self::share_group] {
            match describe(self, id, coordinator) {
                Ok(group) if group.state == "Dead" => {}
                Err(
                    Error::Unsupported { .. }
                    | Error::Refused {
                        code: ResponseError::GroupIdNotFound | ResponseError::UnsupportedVersion,
                        ..
                    },
                ) => {}
                described => return described,
            }
        }
        Err(Error::NoSuchGroup(id.into()))
    }

    /// Finds a group's coordinator, without retries.
    fn coordinator(&mut self, group: &str) -> Result<NodeId> {
        let request = FindCoordinatorRequest::default().with_key(text(group));
        self.find_coordinator(&request, &format!("group {group}"))
    }
}
