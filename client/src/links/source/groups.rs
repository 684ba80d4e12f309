//! Reads the offsets of the groups that one of the source's brokers coordinates.

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{GroupId, ListGroupsRequest, OffsetFetchRequest};
use kafka_protocol::protocol::StrBytes;
use penstock_core::Offset;
use penstock_link::Group;

use super::cause;
use crate::{Connection, Error, Result, check};

/// The first version of OffsetFetch that takes several groups.
const BATCHED: i16 = 8;
const GROUPS_PER_REQUEST: usize = 200;

/// A partition's topic, index, error code, offset and metadata, which two versions have in different types.
type Committed<'a> = (&'a str, i32, i16, i64, &'a Option<StrBytes>);

macro_rules! committed {
    ($topics:expr) => {
        $topics.iter().flat_map(|topic| {
            let name = topic.name.as_str();
            topic.partitions.iter().map(move |it| {
                (name, it.partition_index, it.error_code, it.committed_offset, &it.metadata)
            })
        })
    };
}

fn group<'a>(
    id: &GroupId,
    error_code: i16,
    committed: impl Iterator<Item = Committed<'a>>,
) -> Group {
    let subject = format!("cannot read the offsets of group {} on the source", id.as_str());
    let offsets = committed.filter(|it| it.2 != 0 || it.3 >= 0).map(
        |(topic, index, code, offset, metadata)| {
            let metadata = metadata.as_deref().unwrap_or_default().into();
            check(code, None, &subject).map(|()| ((topic.into(), index), Offset(offset), metadata))
        },
    );
    let offsets = check(error_code, None, &subject).and_then(|()| offsets.collect());
    Group { id: id.to_string(), offsets: Some(offsets.map_err(cause)) }
}

pub(super) fn read(
    connection: &mut Connection,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Vec<Group>> {
    let listed = connection.call(&ListGroupsRequest::default())?;
    check(listed.error_code, None, "cannot list the source's groups")?;
    let wanted = listed.groups.into_iter().filter(|it| is_wanted(&it.group_id));
    let (shared, others): (Vec<_>, Vec<_>) =
        wanted.partition(|it| it.protocol_type.as_str() == "share");
    let mut groups = Vec::from_iter(
        shared.iter().map(|it| Group { id: it.group_id.to_string(), offsets: None }),
    );
    if !connection.has_version::<OffsetFetchRequest>(BATCHED) {
        for id in others.into_iter().map(|it| it.group_id) {
            let request = OffsetFetchRequest::default().with_group_id(id.clone()).with_topics(None);
            let response = connection.call(&request)?;
            groups.push(group(&id, response.error_code, committed!(response.topics)));
        }
        return Ok(groups);
    }
    for batch in others.chunks(GROUPS_PER_REQUEST) {
        let all = OffsetFetchRequestGroup::default().with_topics(None);
        let asked = batch.iter().map(|it| all.clone().with_group_id(it.group_id.clone()));
        let response = connection
            .call_in(&OffsetFetchRequest::default().with_groups(asked.collect()), BATCHED)?;
        if response.groups.len() < batch.len() {
            return Err(Error::omitted("a group"));
        }
        groups.extend(
            response
                .groups
                .iter()
                .map(|it| group(&it.group_id, it.error_code, committed!(it.topics))),
        );
    }
    Ok(groups)
}
