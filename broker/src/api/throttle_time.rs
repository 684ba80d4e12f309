//! Sets `throttle_time_ms` in a response that is already encoded, so that no handler has to. The field
//! is the first of every response that has it, but for Produce, ApiVersions and OffsetDelete.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use penstock_protocol::frame::PREFIX_BYTES;

use super::Header;

/// The version from which an API's response begins with the field.
fn since(api: ApiKey) -> Option<i16> {
    use ApiKey::*;
    Some(match api {
        Produce | ApiVersions | SaslHandshake | SaslAuthenticate | OffsetDelete
        | WriteTxnMarkers | DescribeQuorum => return None,
        Metadata | OffsetCommit | OffsetFetch => 3,
        ListOffsets | JoinGroup | CreateTopics | OffsetForLeaderEpoch => 2,
        Fetch | FindCoordinator | Heartbeat | LeaveGroup | SyncGroup | DescribeGroups
        | ListGroups | DeleteTopics => 1,
        _ => 0,
    })
}

pub(crate) fn with_throttle_time(frame: Bytes, header: Header, throttle_ms: i32) -> Bytes {
    let has_field =
        |api: &ApiKey| header.old.is_none() && since(*api).is_some_and(|it| header.version >= it);
    let Some(api) = ApiKey::try_from(header.key).ok().filter(has_field) else { return frame };
    // The response's header is a correlation id and, if it is flexible, an empty list of tags.
    let at = PREFIX_BYTES + 4 + usize::from(api.response_header_version(header.version) > 0);
    let mut frame = BytesMut::from(frame);
    frame[at..at + 4].copy_from_slice(&throttle_ms.to_be_bytes());
    frame.freeze()
}
