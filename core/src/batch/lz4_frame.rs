//! Reads an lz4 frame as strictly as Kafka's consumers do, so that no stored batch can block a
//! consumer. The input must be exactly one frame, with independent blocks and an end mark.

use std::io;

use lz4_flex::block::{DecompressError, decompress_into};
use twox_hash::XxHash32;

use super::Undecodable;

const MAGIC: u32 = 0x184d_2204;
const VERSION_1_INDEPENDENT: u8 = 0x60;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const STORED: u32 = 1 << 31;

fn require(condition: bool, fault: &str) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::other(format!("the lz4 frame {fault}"))) }
}

fn take<'a>(input: &mut &'a [u8], size: usize) -> io::Result<&'a [u8]> {
    input.split_off(..size).ok_or_else(|| io::Error::other("the lz4 frame is truncated"))
}

fn word(input: &mut &[u8]) -> io::Result<u32> {
    Ok(u32::from_le_bytes(take(input, 4)?.try_into().expect("four were taken")))
}

pub(super) fn decompress(
    mut input: &[u8],
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), Undecodable> {
    let input = &mut input;
    require(word(input)? == MAGIC, "has the wrong magic number")?;
    let flags = input.first().copied().unwrap_or(0);
    let options = BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM;
    require(flags & !options == VERSION_1_INDEPENDENT, "has linked blocks or a dictionary")?;
    let descriptor = take(input, if flags & CONTENT_SIZE == 0 { 2 } else { 10 })?;
    require(matches!(descriptor[1], 0x40 | 0x50 | 0x60 | 0x70), "has no valid block size")?;
    let max_block = 1 << (8 + 2 * (descriptor[1] >> 4));
    let checksum = (XxHash32::oneshot(0, descriptor) >> 8) as u8;
    require(take(input, 1)? == [checksum], "has a damaged header")?;
    while let stated @ 1.. = word(input)? {
        let block = take(input, (stated & !STORED) as usize)?;
        require((1..=max_block).contains(&block.len()), "has a block of an impossible size")?;
        if flags & BLOCK_CHECKSUMS != 0 {
            require(word(input)? == XxHash32::oneshot(0, block), "has a damaged block")?;
        }
        if stated & STORED == 0 {
            expand(block, max_block, out)?;
        } else {
            out.try_reserve(block.len()).map_err(io::Error::from)?;
            out.extend_from_slice(block);
        }
        if out.len() > limit {
            return Err(Undecodable::OverLimit(limit));
        }
    }
    if flags & CONTENT_CHECKSUM != 0 {
        require(word(input)? == XxHash32::oneshot(0, out), "has damaged contents")?;
    }
    let size = descriptor[2..].try_into().map_or(0, u64::from_le_bytes);
    require(size == 0 || size == out.len() as u64, "states the wrong size")?;
    Ok(require(input.is_empty(), "is followed by other bytes")?)
}

/// Decompresses one block onto `out`. The output size is guessed and then grown, since zeroing 4
/// MiB for each small block would be slow.
fn expand(block: &[u8], max_block: usize, out: &mut Vec<u8>) -> io::Result<()> {
    let (start, mut room) = (out.len(), block.len());
    loop {
        room = (room * 16).min(max_block);
        out.try_reserve(start + room - out.len())?;
        out.resize(start + room, 0);
        match decompress_into(block, &mut out[start..]) {
            Err(DecompressError::OutputTooSmall { .. }) if room < max_block => {}
            outcome => {
                return outcome.map(|size| out.truncate(start + size)).map_err(io::Error::other);
            }
        }
    }
}
