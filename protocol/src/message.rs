//! Whole requests and responses, with their headers, to and from bytes.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};
use penstock_core::ApiError;

use crate::decode;
use crate::frame::{self, PREFIX_BYTES};

/// A string for a message, in memory of its own.
pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// An error's text, cut to a length that every version can carry, since it may quote the request.
pub fn error_message(error: &ApiError) -> Option<StrBytes> {
    Some(text(&error.message[..error.message.floor_char_boundary(2000)]))
}

/// The error code and error message of a result. A success carries no message.
pub fn error_fields<T>(outcome: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    outcome.as_ref().err().map_or((0, None), |error| (error.code.into(), error_message(error)))
}

/// The start of a request's frame: room for the prefix, then the header. [`frame::finish`] ends it.
pub fn encode_request_header<R: Request>(
    version: i16,
    correlation_id: i32,
    client_id: &'static str,
) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_static_str(client_id)));
    let mut frame = Vec::with_capacity(64);
    frame.put_bytes(0, PREFIX_BYTES);
    header.encode(&mut frame, R::header_version(version)).expect("a header encodes");
    frame
}

/// A request's whole frame. It fails if the request sets a field that its version lacks.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &'static str,
) -> anyhow::Result<Bytes> {
    let mut frame = encode_request_header::<R>(version, correlation_id, client_id);
    request.encode(&mut frame, version)?;
    i32::try_from(frame.len())?;
    Ok(frame::finish(frame, 0))
}

/// A response's whole frame.
pub fn encode_response<R: Encodable + HeaderVersion>(
    response: &R,
    version: i16,
    correlation_id: i32,
) -> anyhow::Result<Bytes> {
    let tags = usize::from(R::header_version(version) > 0);
    let size = i32::try_from(PREFIX_BYTES + 4 + tags + response.compute_size(version)?)?;
    let mut frame = Vec::new();
    frame.try_reserve_exact(size as usize)?;
    frame.put_bytes(0, PREFIX_BYTES);
    frame.put_i32(correlation_id);
    frame.put_bytes(0, tags);
    response.encode(&mut frame, version)?;
    Ok(frame::finish(frame, 0))
}

/// Takes the correlation id and the response to a request of type `R` off a frame's body.
pub fn decode_response<R: Request>(
    body: &mut Bytes,
    version: i16,
) -> Result<(i32, R::Response), String> {
    let header: ResponseHeader = decode(body, R::Response::header_version(version))?;
    Ok((header.correlation_id, decode(body, version)?))
}
