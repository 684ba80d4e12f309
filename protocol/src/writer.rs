//! Writes a response by hand, in pieces around the file ranges that go out by `sendfile`.

use bytes::{BufMut, Bytes};
use penstock_core::metadata::Broker;
use penstock_core::{Endpoint, LeaderEpoch};
use smallvec::SmallVec;

use crate::frame;

/// The leader that a client should turn to, after it came to the wrong broker (KIP-951).
pub struct CurrentLeader<'a> {
    pub epoch: LeaderEpoch,
    pub broker: &'a Broker,
    pub endpoint: &'a Endpoint,
}

/// `F` is a range of a file, which the encoder hands back untouched.
pub enum Records<F> {
    Copied(Bytes),
    File { range: F, size: usize },
}

/// A frame in pieces: bytes, each followed by a range of a file, if any.
pub type Pieces<F> = SmallVec<[(Bytes, Option<F>); 2]>;

pub(crate) struct Writer<F> {
    pub is_flexible: bool,
    pub bytes: Vec<u8>,
    /// Each file range, with how many of `bytes` go before it.
    ranges: SmallVec<[(usize, F); 2]>,
    range_bytes: usize,
}

impl<F> Records<F> {
    pub(crate) fn copied_bytes(&self) -> usize {
        if let Self::Copied(bytes) = self { bytes.len() } else { 0 }
    }
}

impl<F> Writer<F> {
    pub fn new(is_flexible: bool, room: usize) -> Self {
        Self {
            is_flexible,
            bytes: Vec::with_capacity(room),
            ranges: SmallVec::new(),
            range_bytes: 0,
        }
    }

    /// Writes the header of a response whose partitions take about `room` bytes.
    pub fn start(correlation_id: i32, is_flexible: bool, room: usize) -> Self {
        let mut out = Self::new(is_flexible, 96 + room);
        out.bytes.put_bytes(0, frame::PREFIX_BYTES);
        out.bytes.put_i32(correlation_id);
        out.no_tags();
        out
    }

    pub fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.bytes.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.put_u8(value as u8);
    }

    pub fn length(&mut self, length: usize) {
        if self.is_flexible { self.varint(length + 1) } else { self.bytes.put_i32(length as i32) }
    }

    pub fn text(&mut self, text: Option<&str>) {
        match self.is_flexible {
            true => self.varint(text.map_or(0, |text| text.len() + 1)),
            false => self.bytes.put_i16(text.map_or(-1, |text| text.len() as i16)),
        }
        self.bytes.put_slice(text.unwrap_or_default().as_bytes());
    }

    pub fn no_tags(&mut self) {
        self.bytes.put_bytes(0, self.is_flexible.into());
    }

    /// Takes the records, and leaves none in their place.
    pub fn records(&mut self, records: &mut Records<F>) {
        match std::mem::replace(records, Records::Copied(Bytes::new())) {
            Records::Copied(bytes) => {
                self.length(bytes.len());
                self.bytes.put_slice(&bytes);
            }
            Records::File { range, size } => {
                self.length(size);
                self.ranges.push((self.bytes.len(), range));
                self.range_bytes += size;
            }
        }
    }

    /// Lists the address of each leader once.
    pub fn endpoints(&mut self, mut leaders: Vec<&CurrentLeader>) {
        leaders.sort_by_key(|leader| leader.broker.id);
        leaders.dedup_by_key(|leader| leader.broker.id);
        self.length(leaders.len());
        for CurrentLeader { broker, endpoint, .. } in leaders {
            self.bytes.put_i32(broker.id.0);
            self.text(Some(&endpoint.host));
            self.bytes.put_i32(endpoint.port.into());
            self.text(broker.rack.as_deref());
            self.no_tags();
        }
    }

    pub fn finish(self) -> Pieces<F> {
        let mut rest = frame::finish(self.bytes, self.range_bytes);
        let (mut taken, mut pieces) = (0, Pieces::new());
        for (before, range) in self.ranges {
            pieces.push((rest.split_to(before - taken), Some(range)));
            taken = before;
        }
        pieces.extend((!rest.is_empty()).then_some((rest, None)));
        pieces
    }
}
