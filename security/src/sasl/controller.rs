//! A login on a controller's listener, which speaks none of Kafka's requests. The caller opens with
//! a mechanism's name, then sends bare tokens. Each answer is a verdict byte, then a token or a cause.

use penstock_core::access::Mechanism;

/// The last byte is the version.
const OPENING: &[u8] = b"PENSTOCK-SASL\x01";
const GO_ON: u8 = 0;
const REFUSED: u8 = 1;

pub(super) fn opening(mechanism: Mechanism) -> Vec<u8> {
    [OPENING, mechanism.name().as_bytes()].concat()
}

pub fn read_opening(frame: &[u8]) -> Option<Mechanism> {
    Mechanism::named(std::str::from_utf8(frame.strip_prefix(OPENING)?).ok()?)
}

/// A whole frame, with its length.
pub fn reply(outcome: Result<&[u8], &str>) -> Vec<u8> {
    let (verdict, body) =
        outcome.map_or_else(|cause| (REFUSED, cause.as_bytes()), |token| (GO_ON, token));
    [&(body.len() as u32 + 1).to_be_bytes()[..], &[verdict], body].concat()
}

pub(super) fn read_reply(frame: &[u8]) -> Option<Result<Vec<u8>, String>> {
    match frame {
        [GO_ON, token @ ..] => Some(Ok(token.into())),
        // A controller that takes no logins has sent its greeting.
        [REFUSED, cause @ ..] if !cause.starts_with(b"PENSTOCK") => {
            Some(Err(String::from_utf8_lossy(cause).into()))
        }
        _ => None,
    }
}
