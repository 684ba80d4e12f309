//! The buffer of one request.

/// The buffer alignment that `O_DIRECT` needs on any common device.
const ALIGNMENT: usize = 4096;

#[derive(Clone)]
pub struct Block {
    /// The block, with room to spare for aligning it.
    memory: Vec<u8>,
}

impl Block {
    /// A block of bytes that no storage layer can compress.
    pub fn random(size_bytes: u64) -> Self {
        let mut memory = vec![0; size_bytes as usize + ALIGNMENT];
        fastrand::fill(&mut memory);
        Self { memory }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let skip = self.memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let size = self.memory.len() - ALIGNMENT;
        &mut self.memory[skip..][..size]
    }

    /// Makes every page unique, so that no storage layer can deduplicate the writes.
    pub fn make_unique(&mut self) {
        self.bytes().chunks_mut(ALIGNMENT).for_each(|page| fastrand::fill(&mut page[..8]));
    }
}
