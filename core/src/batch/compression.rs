//! Compression in the framings that Kafka's clients use. Decompressed output is always bounded.

use std::cell::RefCell;
use std::io::{self, Read, Write};

use super::BatchConfig;
use crate::Codec;

/// Java's snappy framing is this magic, two version numbers, and then length-prefixed blocks.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// Snappy's densest element turns 3 bytes into 64.
const SNAPPY_MAX_RATIO: usize = 22;

thread_local! {
    /// Each thread reuses a zstd context, since creating one costs more than decoding a small
    /// batch.
    static ZSTD: RefCell<Option<zstd::zstd_safe::DCtx<'static>>> = const { RefCell::new(None) };
}

#[derive(Debug, thiserror::Error)]
pub enum Undecodable {
    #[error("its records decompress to more than {0} bytes")]
    OverLimit(usize),
    #[error("its records do not decompress: {0}")]
    Corrupt(#[from] io::Error),
}

/// Returns the uncompressed records: `input` itself, or at most `limit` bytes held in `scratch`.
pub fn decompress<'a>(
    codec: Codec,
    input: &'a [u8],
    limit: usize,
    scratch: &'a mut Vec<u8>,
) -> Result<&'a [u8], Undecodable> {
    scratch.clear();
    match codec {
        Codec::None => return Ok(input),
        Codec::Gzip => drain(flate2::bufread::MultiGzDecoder::new(input), limit, scratch)?,
        Codec::Snappy => unsnap(input, limit, scratch)?,
        Codec::Lz4 => super::lz4_frame::decompress(input, limit, scratch)?,
        Codec::Zstd => unzstd(input, limit, scratch)?,
    }
    Ok(scratch)
}

fn drain(decoder: impl Read, limit: usize, out: &mut Vec<u8>) -> Result<(), Undecodable> {
    decoder.take(limit as u64 + 1).read_to_end(out)?;
    if out.len() > limit { Err(Undecodable::OverLimit(limit)) } else { Ok(()) }
}

fn unzstd(input: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), Undecodable> {
    const KEPT_CONTEXT_BYTES: usize = 16 << 20;
    let context = ZSTD.take().or_else(zstd::zstd_safe::DCtx::try_create);
    let mut context = context.ok_or(io::Error::from(io::ErrorKind::OutOfMemory))?;
    drain(zstd::stream::read::Decoder::with_context(input, &mut context), limit, out)?;
    // A context is dropped after an error, which leaves it mid-frame, and after a huge window.
    ZSTD.set(Some(context).filter(|context| context.sizeof() <= KEPT_CONTEXT_BYTES));
    Ok(())
}

fn unsnap(input: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), Undecodable> {
    let Some(framed) = input.strip_prefix(XERIAL_MAGIC) else {
        return unsnap_block(input, limit, out);
    };
    let truncated = || io::Error::other("a snappy block is truncated");
    let mut rest = framed.get(XERIAL_VERSIONS.len()..).ok_or_else(truncated)?;
    while !rest.is_empty() {
        let (length, tail) = rest.split_first_chunk().ok_or_else(truncated)?;
        let length = u32::from_be_bytes(*length) as usize;
        let (block, tail) = tail.split_at_checked(length).ok_or_else(truncated)?;
        unsnap_block(block, limit, out)?;
        rest = tail;
    }
    Ok(())
}

fn unsnap_block(block: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), Undecodable> {
    let (start, size) = (out.len(), snap::raw::decompress_len(block).map_err(io::Error::from)?);
    if size > block.len() * SNAPPY_MAX_RATIO {
        return Err(io::Error::other("a snappy block states a size that it cannot reach").into());
    }
    if start + size > limit {
        return Err(Undecodable::OverLimit(limit));
    }
    out.try_reserve(size).map_err(io::Error::from)?;
    out.resize(start + size, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..]).map_err(io::Error::from)?;
    Ok(())
}

/// Compresses in the framing that every client can read, at the topic's level.
pub(super) fn compress(codec: Codec, input: &[u8], config: &BatchConfig) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    // Reserving up front makes running out of memory an error instead of an abort.
    out.try_reserve(input.len() + input.len() / 5 + 1024)?;
    match codec {
        Codec::None => out.extend_from_slice(input),
        Codec::Gzip => {
            let level = u32::try_from(config.gzip_level).map(flate2::Compression::new);
            let mut encoder = flate2::write::GzEncoder::new(&mut out, level.unwrap_or_default());
            encoder.write_all(input)?;
            encoder.finish()?;
        }
        Codec::Snappy => {
            out.extend([XERIAL_MAGIC, XERIAL_VERSIONS].concat());
            let mut encoder = snap::raw::Encoder::new();
            for block in input.chunks(XERIAL_BLOCK_BYTES) {
                let block = encoder.compress_vec(block)?;
                out.extend((block.len() as u32).to_be_bytes());
                out.extend(block);
            }
        }
        Codec::Lz4 => {
            // Java reads only independent blocks, which is this encoder's default.
            let frame = lz4_flex::frame::FrameInfo::new();
            let frame = frame.block_size(lz4_flex::frame::BlockSize::Max64KB);
            let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, &mut out);
            encoder.write_all(input)?;
            encoder.finish()?;
        }
        // Given the input's size, zstd sizes its tables to suit. A stream would use the largest.
        Codec::Zstd => {
            zstd::bulk::Compressor::new(config.zstd_level)?.compress_to_buffer(input, &mut out)?;
        }
    }
    out.shrink_to_fit();
    Ok(out)
}
