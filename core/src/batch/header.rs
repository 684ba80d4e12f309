//! The 61-byte header of a record batch. The CRC covers neither base offset nor leader epoch.

use crc_fast::{CrcAlgorithm, Digest};

use crate::{Codec, LeaderEpoch, Offset, ProducerId};

pub const HEADER_BYTES: usize = 61;

const BASE_OFFSET: usize = 0;
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CRC: usize = 17;
pub(super) const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const BASE_TIMESTAMP: usize = 27;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const PRODUCER_EPOCH: usize = 51;
const BASE_SEQUENCE: usize = 53;
const RECORD_COUNT: usize = 57;

/// The low byte of the attributes, which holds every flag.
const FLAGS: usize = ATTRIBUTES + 1;
const CODEC_BITS: u8 = 0x07;
const LOG_APPEND_TIME: u8 = 0x08;
pub(super) const TRANSACTIONAL: u8 = 0x10;
pub(super) const CONTROL: u8 = 0x20;
const DELETE_HORIZON: u8 = 0x40;

/// A batch header whose magic is 2, and whose stated length is at least that of a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header([u8; HEADER_BYTES]);

/// An idempotent batch's producer id, producer epoch, and first and last sequence numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequenced {
    pub producer: ProducerId,
    pub epoch: i16,
    pub first: i32,
    pub last: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the batch has message format {0}, and only format 2 (Kafka 0.11 on) is supported")]
    Magic(i8),
    #[error("the batch states a length of {0} bytes, less than its own header")]
    Length(i32),
    #[error("the batch states checksum {stated:#010x}, but its bytes give {computed:#010x}")]
    Checksum { stated: u32, computed: u32 },
}

impl Header {
    /// Reads the header at the start of `bytes`. Returns `None` if `bytes` is too short.
    pub fn read(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        if let Some(&magic) = bytes.get(MAGIC).filter(|&&magic| magic != 2) {
            return Err(Malformed::Magic(magic as i8));
        }
        let Some(header) = bytes.first_chunk().copied().map(Self) else { return Ok(None) };
        let length = i32::from_be_bytes(header.field(LENGTH));
        if length < (HEADER_BYTES - LEADER_EPOCH) as i32 {
            return Err(Malformed::Length(length));
        }
        Ok(Some(header))
    }

    /// The size that a header states, whatever else is wrong with it.
    pub fn stated_size(header: &[u8]) -> Option<usize> {
        let length = i32::from_be_bytes(*header.get(LENGTH..)?.first_chunk()?);
        Some(LEADER_EPOCH + usize::try_from(length).ok()?).filter(|size| *size >= HEADER_BYTES)
    }

    /// Whether the CRC matches when `bytes` is taken as one batch, whatever length it states.
    pub fn checksum_holds(bytes: &[u8]) -> bool {
        let split = bytes.split_first_chunk();
        split.is_some_and(|(header, records)| Self(*header).verify(records).is_ok())
    }

    /// Whether the CRC of the batch in `bytes` matches, or would match with one bit flipped.
    pub fn is_within_one_bit(bytes: &[u8]) -> bool {
        const CASTAGNOLI: u32 = 0x82f6_3b78;
        let Some((header, records)) = bytes.split_first_chunk() else { return false };
        let difference = Self(*header).crc() ^ Self(*header).checksum(records);
        // What flipping each bit does to the checksum, from the last bit backwards.
        let step = |effect: &u32| Some((effect >> 1) ^ ((effect & 1) * CASTAGNOLI));
        let effects = std::iter::successors(Some(CASTAGNOLI), step);
        difference.count_ones() <= 1
            || effects.take(8 * (bytes.len() - ATTRIBUTES)).any(|effect| effect == difference)
    }

    /// A header for `count` records. `seal` must still set its length and CRC.
    pub(super) fn new(count: i32, timestamps: (i64, i64), producer: (i64, i16, i32)) -> Self {
        let mut header = Self([0; HEADER_BYTES]);
        header.0[MAGIC] = 2;
        header.set(LEADER_EPOCH, LeaderEpoch::NONE.0.to_be_bytes());
        header.set(LAST_OFFSET_DELTA, (count - 1).to_be_bytes());
        header.set(BASE_TIMESTAMP, timestamps.0.to_be_bytes());
        header.set(MAX_TIMESTAMP, timestamps.1.to_be_bytes());
        header.set_producer(ProducerId(producer.0), producer.1, producer.2);
        header.set(RECORD_COUNT, count.to_be_bytes());
        header
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("fields lie within the header")
    }

    fn set<const N: usize>(&mut self, at: usize, value: [u8; N]) {
        self.0[at..at + N].copy_from_slice(&value);
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The size of the whole batch, including this header.
    pub fn size(&self) -> usize {
        LEADER_EPOCH + i32::from_be_bytes(self.field(LENGTH)) as usize
    }

    pub fn base_offset(&self) -> Offset {
        Offset(i64::from_be_bytes(self.field(BASE_OFFSET)))
    }

    pub fn last_offset_delta(&self) -> i32 {
        i32::from_be_bytes(self.field(LAST_OFFSET_DELTA))
    }

    /// Whether the last offset delta is one that a valid batch can have.
    pub fn has_sound_span(&self) -> bool {
        (0..i32::MAX).contains(&self.last_offset_delta())
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset() + i64::from(self.last_offset_delta())
    }

    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        LeaderEpoch(i32::from_be_bytes(self.field(LEADER_EPOCH)))
    }

    pub fn crc(&self) -> u32 {
        u32::from_be_bytes(self.field(CRC))
    }

    /// The batch's codec, or `None` for a codec number that Kafka has not assigned.
    pub fn codec(&self) -> Option<Codec> {
        Codec::ALL.get(usize::from(self.0[FLAGS] & CODEC_BITS)).copied()
    }

    pub fn has_log_append_time(&self) -> bool {
        self.0[FLAGS] & LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.0[FLAGS] & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.0[FLAGS] & CONTROL != 0
    }

    pub fn has_delete_horizon(&self) -> bool {
        self.0[FLAGS] & DELETE_HORIZON != 0
    }

    pub fn base_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(BASE_TIMESTAMP))
    }

    pub fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(MAX_TIMESTAMP))
    }

    /// The timestamp that a consumer sees on a record with this delta.
    pub fn timestamp_at(&self, delta: i64) -> i64 {
        if self.has_log_append_time() {
            self.max_timestamp()
        } else {
            self.base_timestamp().wrapping_add(delta)
        }
    }

    pub fn record_count(&self) -> i32 {
        i32::from_be_bytes(self.field(RECORD_COUNT))
    }

    /// The producer id and epoch, if the batch has a producer id.
    pub fn producer(&self) -> Option<(ProducerId, i16)> {
        let producer = ProducerId(i64::from_be_bytes(self.field(PRODUCER_ID)));
        (producer.0 >= 0).then(|| (producer, i16::from_be_bytes(self.field(PRODUCER_EPOCH))))
    }

    /// The batch's sequence numbers. `None` for a control batch or a batch without a producer id.
    pub fn sequenced(&self) -> Option<Sequenced> {
        let (producer, epoch) = self.producer().filter(|_| !self.is_control())?;
        let first = i32::from_be_bytes(self.field(BASE_SEQUENCE));
        let last = first.wrapping_add(self.last_offset_delta()) & i32::MAX;
        Some(Sequenced { producer, epoch, first, last })
    }

    /// Sets the base offset and the partition leader epoch. The CRC stays valid.
    pub fn assign(&mut self, base_offset: Offset, leader_epoch: LeaderEpoch) {
        self.set(BASE_OFFSET, base_offset.0.to_be_bytes());
        self.set(LEADER_EPOCH, leader_epoch.0.to_be_bytes());
    }

    /// Changes the producer fields. The header must then be sealed again.
    pub fn set_producer(&mut self, producer: ProducerId, epoch: i16, base_sequence: i32) {
        self.set_producer_id(producer);
        self.set(PRODUCER_EPOCH, epoch.to_be_bytes());
        self.set(BASE_SEQUENCE, base_sequence.to_be_bytes());
    }

    pub(super) fn set_producer_id(&mut self, producer: ProducerId) {
        self.set(PRODUCER_ID, producer.0.to_be_bytes());
    }

    pub(super) fn add_flags(&mut self, flags: u8) {
        self.0[FLAGS] |= flags;
    }

    pub(super) fn set_codec(&mut self, codec: Codec) {
        self.0[FLAGS] = self.0[FLAGS] & !CODEC_BITS | codec as u8;
    }

    pub(super) fn set_max_timestamp(&mut self, timestamp: i64, log_append_time: bool) {
        self.set(MAX_TIMESTAMP, timestamp.to_be_bytes());
        self.0[FLAGS] &= !LOG_APPEND_TIME;
        self.0[FLAGS] |= if log_append_time { LOG_APPEND_TIME } else { 0 };
    }

    pub(super) fn set_record_count(&mut self, count: i32) {
        self.set(RECORD_COUNT, count.to_be_bytes());
    }

    pub(super) fn set_delete_horizon(&mut self, wall_ms: i64) {
        self.set(BASE_TIMESTAMP, wall_ms.to_be_bytes());
        self.0[FLAGS] |= DELETE_HORIZON;
    }

    /// Sets the length and the checksum to match `records`.
    pub(super) fn seal(&mut self, records: &[u8]) {
        self.set(LENGTH, ((HEADER_BYTES - LEADER_EPOCH + records.len()) as i32).to_be_bytes());
        self.set(CRC, self.checksum(records).to_be_bytes());
    }

    /// Writes this header over the start of `batch`, with the length and checksum of that batch.
    pub fn seal_into(mut self, batch: &mut [u8]) {
        self.set(LENGTH, ((batch.len() - LEADER_EPOCH) as i32).to_be_bytes());
        batch[..HEADER_BYTES].copy_from_slice(&self.0);
        let crc = super::crc32c(&batch[ATTRIBUTES..]);
        batch[CRC..ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
    }

    pub fn verify(&self, records: &[u8]) -> Result<(), Malformed> {
        self.expect_checksum(self.checksum(records))
    }

    pub(super) fn expect_checksum(&self, computed: u32) -> Result<(), Malformed> {
        let stated = self.crc();
        if stated == computed { Ok(()) } else { Err(Malformed::Checksum { stated, computed }) }
    }

    fn checksum(&self, records: &[u8]) -> u32 {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&self.0[ATTRIBUTES..]);
        digest.update(records);
        digest.finalize() as u32
    }
}
