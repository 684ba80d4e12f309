//! SASL on the controller listener, which speaks none of Kafka's requests. The client opens with a
//! mechanism's name, and then sends bare tokens. Each reply is a status byte, followed by a token
//! or by the cause of a failure.

use bytes::Bytes;
use penstock_core::access::Mechanism;
use penstock_protocol::frame;

/// The last byte is the version.
const OPENING: &[u8] = b"PENSTOCK-SASL\x01";
const GO_ON: u8 = 0;
const REFUSED: u8 = 1;

pub(super) fn opening(mechanism: Mechanism) -> Vec<u8> {
    [OPENING, mechanism.name().as_bytes()].concat()
}

/// The name of the mechanism that an opening frame asks for.
pub fn read_opening(frame: &[u8]) -> Option<&str> {
    std::str::from_utf8(frame.strip_prefix(OPENING)?).ok()
}

/// A whole frame, with its length.
pub fn reply(outcome: Result<&[u8], &str>) -> Bytes {
    let (status, body) =
        outcome.map_or_else(|cause| (REFUSED, cause.as_bytes()), |token| (GO_ON, token));
    frame::of(&[&[status], body])
}

pub(super) fn read_reply(frame: &[u8]) -> Option<Result<Vec<u8>, String>> {
    match frame {
        [GO_ON, token @ ..] => Some(Ok(token.into())),
        // A controller that does not use SASL has sent its hello message instead.
        [REFUSED, cause @ ..] if !cause.starts_with(b"PENSTOCK") => {
            Some(Err(String::from_utf8_lossy(cause).into()))
        }
        _ => None,
    }
}
