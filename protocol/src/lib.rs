//! Kafka's wire protocol, for brokers and clients. Lengths are checked before anything is decoded.

mod connection;
pub mod fetch_response;
pub mod frame;
mod length_guard;
mod message;
pub mod shape;
mod topic_key;

pub use connection::{ConnectionId, ReadInterest};
pub use length_guard::decode;
pub use message::{
    decode_response, encode_request, encode_request_header, encode_response, error_fields,
    error_message, text,
};
pub use topic_key::{TopicKey, bounded_name};
