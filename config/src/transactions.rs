//! The settings of transactions and of the topic that stores them.

use penstock_core::Millis;

use super::Overrides;
use super::setting::Effect::Supported;
use super::setting::Kind::{Bool, Int, Long, Short};
use super::setting::{INT, LONG, Setting, Values, row};

const MIN_ISR: &str = "transaction.state.log.min.isr";
const REPLICATION_FACTOR: &str = "transaction.state.log.replication.factor";

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "transaction.max.timeout.ms", Int(1, INT), "900000",
        "The longest transaction timeout that a producer may ask for."),
    row(Supported, "transaction.memory.max.bytes", Long(1, LONG), "536870912",
        "The memory for transactional ids, beyond which a node refuses new ones. Penstock only."),
    row(Supported, "transactional.id.expiration.ms", Int(1, INT), "604800000",
        "How long an unused transactional id is kept."),
    row(Supported, "transaction.remove.expired.transaction.cleanup.interval.ms", Int(1, INT),
        "3600000", "How often transactional ids are expired."),
    row(Supported, "transaction.partition.verification.enable", Bool, "true",
        "Whether a leader verifies a transaction with its coordinator before accepting the transaction's first write."),
    row(Supported, MIN_ISR, Int(1, INT), "2",
        "The minimum ISR that the transaction topic is created with. Unless this or \
         min.insync.replicas is set, it is 1 while the topic has fewer than three replicas."),
    row(Supported, "transaction.state.log.num.partitions", Int(1, INT), "50",
        "The partitions that the transaction topic is created with."),
    row(Supported, REPLICATION_FACTOR, Short(1, i16::MAX as i64), "3",
        "The replication factor of the transaction topic. Unless it is set, a cluster of fewer \
         brokers puts a replica on each, and adds more as brokers join."),
    row(Supported, "transaction.state.log.segment.bytes", Int(1, INT), "104857600",
        "The segment size that the transaction topic is created with."),
];

#[derive(Clone, Debug)]
pub struct TransactionConfig {
    pub max_timeout_ms: i32,
    pub memory_bytes: usize,
    pub id_expiration_ms: i64,
    pub expiry_check_interval_ms: Millis,
    pub verifies: bool,
    pub min_isr: u32,
    pub is_min_isr_set: bool,
    pub partitions: i32,
    /// `None` means that the replication factor follows the number of brokers.
    pub replication_factor: Option<i16>,
    pub segment_bytes: u32,
}

impl TransactionConfig {
    pub(super) fn read(values: &impl Values, set: &Overrides) -> Self {
        Self {
            max_timeout_ms: values.get("transaction.max.timeout.ms"),
            memory_bytes: values.get("transaction.memory.max.bytes"),
            id_expiration_ms: values.get("transactional.id.expiration.ms"),
            expiry_check_interval_ms: values
                .get("transaction.remove.expired.transaction.cleanup.interval.ms"),
            verifies: values.flag("transaction.partition.verification.enable"),
            min_isr: values.get(MIN_ISR),
            is_min_isr_set: set.contains_key(MIN_ISR),
            partitions: values.get("transaction.state.log.num.partitions"),
            replication_factor: values
                .optional(REPLICATION_FACTOR)
                .filter(|_| set.contains_key(REPLICATION_FACTOR)),
            segment_bytes: values.get("transaction.state.log.segment.bytes"),
        }
    }
}
