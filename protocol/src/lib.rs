//! Kafka's wire protocol, for brokers and clients. Lengths are checked before anything is decoded.

mod connection;
pub mod fetch_response;
pub mod frame;
mod length_guard;
mod message;
pub mod shape;
pub mod share_response;
mod topic_key;
mod writer;

pub use connection::{ConnectionId, ReadInterest};
pub use length_guard::decode;
pub use message::{
    decode_response, encode_request, encode_request_header, encode_response, error_fields,
    error_message, text,
};
pub use topic_key::{TopicKey, bounded_name};
pub use writer::{CurrentLeader, Pieces, Records};
