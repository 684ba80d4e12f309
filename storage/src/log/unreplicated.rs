//! A leader's newest batches, kept in the buffers that they arrived in until the followers have them.
//! One `sendmsg` of a follower's whole response costs less than a `sendfile` for each partition.

use std::collections::VecDeque;

use bytes::Bytes;
use penstock_core::Offset;
use penstock_core::batch::Batch;

const MAX_BATCHES: usize = 32;
/// A batch goes once this many bytes lie between its start and that of the newest.
const MAX_BYTES: u32 = 2 << 20;

/// The batches are always the last ones of the active segment, with no gap.
#[derive(Debug, Default)]
pub(super) struct Unreplicated {
    batches: VecDeque<Kept>,
    is_wanted: bool,
}

#[derive(Debug)]
struct Kept {
    position: u32,
    end: Offset,
    /// The header and the records.
    parts: [Bytes; 2],
}

impl Unreplicated {
    pub fn add(&mut self, position: u32, Batch { header, records }: Batch) {
        if self.is_wanted {
            self.batches.drain(..usize::from(self.batches.len() == MAX_BATCHES));
            while self.batches.pop_front_if(|it| position - it.position > MAX_BYTES).is_some() {}
            let parts = [Bytes::copy_from_slice(header.as_bytes()), records];
            self.batches.push_back(Kept { position, end: header.next_offset(), parts });
        }
    }

    /// Keeps the batches from an offset on, and those that are written later. `None` keeps none.
    pub fn keep_from(&mut self, offset: Option<Offset>) {
        self.is_wanted = offset.is_some();
        while self.batches.pop_front_if(|kept| offset.is_none_or(|it| kept.end <= it)).is_some() {}
    }

    pub fn clear(&mut self) {
        self.batches = VecDeque::new();
    }

    /// The bytes from a batch's position on, at least `size` of them. Empty if they are not kept.
    pub fn parts(&self, position: u32, size: usize) -> Vec<Bytes> {
        let Ok(first) = self.batches.binary_search_by_key(&position, |kept| kept.position) else {
            return Vec::new();
        };
        let count =
            self.batches.partition_point(|it| (it.position as usize) < position as usize + size);
        let mut parts = Vec::with_capacity(2 * (count - first));
        self.batches.range(first..count).for_each(|kept| parts.extend_from_slice(&kept.parts));
        parts
    }
}
