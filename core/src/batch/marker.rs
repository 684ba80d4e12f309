//! The control batch that ends a transaction in one partition.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::{Batch, BatchBuilder, Header, Records};
use crate::{Codec, ProducerId};

/// The version of a control record's key and of its value.
const VERSION: i16 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub producer: ProducerId,
    pub epoch: i16,
    pub commits: bool,
    pub coordinator_epoch: i32,
    /// Identifies which of the producer's transactions the marker ends. Serials only increase, so a
    /// late or repeated marker cannot end the next transaction. A marker written by an operator has
    /// no serial, and ends whichever transaction is open.
    pub serial: Option<u64>,
}

impl Marker {
    /// Encodes Kafka's control record. The serial follows the value's fields, where Kafka's readers
    /// ignore it.
    pub fn batch(&self, wall_ms: i64) -> Batch {
        let key = [VERSION.to_be_bytes(), i16::from(self.commits).to_be_bytes()].concat();
        let mut value = VERSION.to_be_bytes().to_vec();
        value.put_i32(self.coordinator_epoch);
        value.extend(self.serial.into_iter().flat_map(u64::to_be_bytes));
        let builder = BatchBuilder::control(self.producer, self.epoch);
        builder.record(wall_ms, Some(&key), Some(&value)).build(Codec::None)
    }

    /// Reads a transaction marker, which is never compressed. Returns `None` for any other batch.
    pub fn read(header: &Header, records: &[u8]) -> Option<Self> {
        let (producer, epoch) = header.producer().filter(|_| header.is_control())?;
        let record = Records::new(records).next()?.ok()?;
        let commits = match record.key?.get(2..4)? {
            [0, kind @ (0 | 1)] => *kind == 1,
            _ => return None,
        };
        let mut value = record.value?.get(2..)?;
        let coordinator_epoch = value.try_get_i32().ok()?;
        Some(Self { producer, epoch, commits, coordinator_epoch, serial: value.try_get_u64().ok() })
    }
}
