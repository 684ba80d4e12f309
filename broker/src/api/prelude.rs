//! The names that nearly every handler uses.

pub(super) use kafka_protocol::messages::*;
pub(super) use penstock_controller::Outcome;
pub(super) use penstock_core::access::{Operation, ResourceType};
pub(super) use penstock_core::{ApiError, ErrorCode, NodeId};
pub(super) use penstock_protocol::shape::Field::*;
pub(super) use penstock_protocol::shape::*;
pub(super) use penstock_protocol::{TopicKey, error_fields, text};

pub(super) use super::{Call, Handler, Snapshot, Step};
pub(super) use crate::context::CLUSTER;
