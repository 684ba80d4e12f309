//! The three ways from the page cache to a socket: zero-copy by `sendfile` or `splice`, or a copy.
//! None keeps bytes between calls, so what a full socket does not take is read again later.

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::sys::sendfile::sendfile;

const PIPE_BYTES: i32 = 1 << 20;
/// The copy buffer is small enough to stay in the CPU cache between the two copies.
const COPY_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct FileSender(Path);

#[derive(Default)]
enum Path {
    #[default]
    Sendfile,
    Splice {
        pipe: (OwnedFd, OwnedFd),
        sink: File,
    },
    Copy(Vec<u8>),
}

impl FileSender {
    pub fn splicing() -> io::Result<Self> {
        let pipe = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // If the pipe cannot be enlarged, it only takes more calls.
        let _ = fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
        Ok(Self(Path::Splice { pipe, sink: File::options().write(true).open("/dev/null")? }))
    }

    pub fn copying() -> Self {
        Self(Path::Copy(vec![0; COPY_BYTES]))
    }

    /// Returns how many bytes were sent. The caller holds `file` open.
    pub(crate) fn send(
        &mut self,
        socket: &TcpStream,
        file: RawFd,
        position: u64,
        size: usize,
    ) -> io::Result<usize> {
        // SAFETY: the chunk that this range belongs to keeps the descriptor open.
        let (file, mut at) = (unsafe { BorrowedFd::borrow_raw(file) }, position as i64);
        match &mut self.0 {
            Path::Sendfile => whole(sendfile(socket, file, Some(&mut at), size)?),
            Path::Splice { pipe, sink } => {
                let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
                let piped = whole(splice(file, Some(&mut at), &pipe.1, None, size, flags)?)?;
                let sent = splice(&pipe.0, None, socket, None, piped, flags);
                let mut left = piped - sent.unwrap_or(0);
                // Bytes left in the pipe would go to the next connection.
                while left > 0 {
                    let dropped = splice(&pipe.0, None, &*sink, None, left, flags);
                    left -= dropped.expect("/dev/null takes what a pipe holds");
                }
                Ok(sent?)
            }
            Path::Copy(buffer) => {
                let buffer = &mut buffer[..size.min(COPY_BYTES)];
                let read = whole(nix::sys::uio::pread(file, buffer, at)?)?;
                socket2::SockRef::from(socket).send_with_flags(&buffer[..read], libc::MSG_NOSIGNAL)
            }
        }
    }
}

/// Returns how many bytes were read. The caller holds `file` open.
pub(crate) fn read_range(file: RawFd, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
    // SAFETY: the chunk that this range belongs to keeps the descriptor open.
    whole(nix::sys::uio::pread(unsafe { BorrowedFd::borrow_raw(file) }, buffer, position as i64)?)
}

/// Fails if a file ends early. The frame's length has been sent, so the connection cannot go on.
fn whole(read: usize) -> io::Result<usize> {
    match read {
        0 => Err(io::Error::other("the log was truncated while it was being sent")),
        read => Ok(read),
    }
}
