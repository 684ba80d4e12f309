//! Frames: a big-endian length of four bytes, then that many bytes. Kafka's messages and Penstock's
//! own messages between nodes are all framed this way.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};

pub const PREFIX_BYTES: usize = 4;

/// The size, prefix included, of the frame that `bytes` starts with, once its prefix is there.
#[inline]
pub fn size(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|prefix| PREFIX_BYTES + u32::from_be_bytes(*prefix) as usize)
}

/// The prefix of a frame whose body has `body_bytes`.
#[inline]
pub fn prefix(body_bytes: usize) -> [u8; PREFIX_BYTES] {
    (body_bytes as u32).to_be_bytes()
}

/// A whole frame whose body is `parts`, one after another.
pub fn of(parts: &[&[u8]]) -> Bytes {
    let prefix = prefix(parts.iter().map(|part| part.len()).sum());
    [&[&prefix[..]], parts].concat().concat().into()
}

/// Fills in the prefix of `frame`, which starts with room for it. `following_bytes` of the body are
/// sent separately, after `frame` or between its parts.
#[inline]
pub fn finish(mut frame: Vec<u8>, following_bytes: usize) -> Bytes {
    let prefix = prefix(frame.len() - PREFIX_BYTES + following_bytes);
    frame[..PREFIX_BYTES].copy_from_slice(&prefix);
    frame.into()
}

/// Takes the body of the first frame off `buffer`, if the whole frame is there.
pub fn split(buffer: &mut BytesMut) -> Option<Bytes> {
    let mut frame = buffer.split_to(size(buffer).filter(|size| *size <= buffer.len())?).freeze();
    frame.advance(PREFIX_BYTES);
    Some(frame)
}

/// Reads one frame's body from a blocking stream. Memory grows with the bytes that arrive, not with
/// the stated size. The inner error is the prefix of a frame that states more than `max_bytes`.
pub fn read(
    stream: &mut impl Read,
    max_bytes: usize,
) -> io::Result<Result<Bytes, [u8; PREFIX_BYTES]>> {
    let mut body = Vec::new();
    Ok(read_into(stream, max_bytes, &mut body)?.map(|_| body.into()))
}

/// Like [`read`], into the start of `buffer`, which is never shortened. Returns the body's size.
pub fn read_into(
    stream: &mut impl Read,
    max_bytes: usize,
    buffer: &mut Vec<u8>,
) -> io::Result<Result<usize, [u8; PREFIX_BYTES]>> {
    const FIRST_BYTES: usize = 64 << 10;
    let (mut prefix, mut filled) = ([0; PREFIX_BYTES], 0);
    stream.read_exact(&mut prefix)?;
    let stated = u32::from_be_bytes(prefix) as usize;
    if stated > max_bytes {
        return Ok(Err(prefix));
    }
    while filled < stated {
        let end = stated.min(buffer.len().max(2 * filled).max(FIRST_BYTES));
        buffer.resize(buffer.len().max(end), 0);
        stream.read_exact(&mut buffer[filled..end])?;
        filled = end;
    }
    Ok(Ok(stated))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_comes_back_only_once_it_is_whole() {
        let frame = of(&[b"ab", b"c"]);
        assert_eq!(frame, finish(b"....abc".into(), 0));
        for end in 0..frame.len() {
            assert_eq!(split(&mut frame[..end].into()), None);
            assert!(read(&mut &frame[..end], 3).is_err());
        }
        assert_eq!(split(&mut frame[..].into()).unwrap(), "abc");
        assert_eq!(read(&mut &frame[..], 3).unwrap().unwrap(), "abc");
        assert_eq!(read(&mut &frame[..], 2).unwrap(), Err([0, 0, 0, 3]));
    }
}
