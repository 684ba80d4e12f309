//! Kafka's messages to and from bytes. Nothing is decoded before its lengths have been walked.

pub(crate) mod fetch_response;
pub(crate) mod shape;

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::{FetchResponse, RequestHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use penstock_core::ApiError;

use shape::Walker;

/// A string for a message, in memory of its own.
pub(crate) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// Cut to a length that every version can carry, since it may quote the request.
pub(crate) fn cause(error: &ApiError) -> Option<StrBytes> {
    Some(text(&error.message[..error.message.floor_char_boundary(2000)]))
}

/// The error code and message fields of a result. A success carries no text.
pub(crate) fn verdict<T>(outcome: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    outcome.as_ref().err().map_or((0, None), |error| (error.code.into(), cause(error)))
}

/// A whole frame, with its length.
pub(crate) fn encode_response<R: Encodable + HeaderVersion>(
    response: &R,
    version: i16,
    correlation_id: i32,
) -> anyhow::Result<Bytes> {
    let tags = usize::from(R::header_version(version) > 0);
    let size = 4 + tags + response.compute_size(version)?;
    let mut frame = Vec::new();
    frame.try_reserve_exact(4 + size)?;
    frame.put_i32(size.try_into()?);
    frame.put_i32(correlation_id);
    frame.put_bytes(0, tags);
    response.encode(&mut frame, version)?;
    Ok(frame.into())
}

/// A whole frame, with its length.
pub(crate) fn encode_request<R: Request>(request: &R, version: i16, correlation_id: i32) -> Bytes {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_static_str("penstock")));
    let mut frame = vec![0; 4];
    let encoded = header.encode(&mut frame, R::header_version(version));
    encoded.and_then(|()| request.encode(&mut frame, version)).expect("our own request encodes");
    let size = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    frame.into()
}

/// For flexible versions only.
pub(crate) fn decode_fetch_response(frame: Bytes, version: i16) -> Result<FetchResponse, String> {
    let undecodable =
        |cause: &dyn std::fmt::Display| format!("its answer does not decode: {cause}");
    let mut walker = Walker::new(&frame, version, true, frame.len());
    walker.walk(&[shape::INT32]).map_err(|fault| undecodable(&fault))?;
    let mut body = frame.slice_ref(walker.rest());
    walker.walk(fetch_response::SHAPE).map_err(|fault| undecodable(&fault))?;
    FetchResponse::decode(&mut body, version).map_err(|fault| undecodable(&fault))
}
