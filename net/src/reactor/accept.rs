//! Listening sockets, watched through an epoll set that the driver in turn watches.
//!
//! A ring holds on to what it watches until the kernel has torn it down, some time after the
//! process has died. Epoll does not, so a killed node's port refuses and is free again at once.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::{LISTENERS, Reactor};

#[derive(Default)]
pub(super) struct Listeners {
    epoll: Option<Epoll>,
    /// Each listening socket, with whether it may have a connection waiting.
    sockets: Vec<(TcpListener, bool)>,
}

impl Listeners {
    pub fn are_waiting(&self) -> bool {
        self.sockets.iter().any(|socket| socket.1)
    }

    /// Returns what to watch again, should the watch have ended.
    pub fn became_ready(&mut self) -> Option<(RawFd, i16)> {
        self.sockets.iter_mut().for_each(|socket| socket.1 = true);
        Some((self.epoll.as_ref()?.0.as_raw_fd(), libc::POLLIN))
    }
}

impl<F> Reactor<F> {
    /// Listeners are numbered from 0 in the order given.
    pub fn listen(&mut self, listener: TcpListener) -> io::Result<()> {
        let epoll = match &mut self.listeners.epoll {
            Some(epoll) => epoll,
            none => {
                let epoll = none.insert(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
                self.driver.watch(epoll.0.as_fd(), libc::POLLIN, LISTENERS)?;
                epoll
            }
        };
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        self.listeners.sockets.push((listener, true));
        Ok(())
    }

    pub fn stop_listening(&mut self) {
        self.listeners.sockets.clear();
    }

    /// A new connection from a listener that `has_room`. Connections to the other listeners wait in
    /// their backlog.
    pub fn accept(
        &mut self,
        has_room: impl Fn(usize) -> bool,
    ) -> Option<(usize, TcpStream, SocketAddr)> {
        for (index, (listener, waiting)) in self.listeners.sockets.iter_mut().enumerate() {
            if *waiting && has_room(index) {
                match listener.accept() {
                    Ok((socket, peer)) => return Some((index, socket, peer)),
                    // Other failures, such as a lack of descriptors, are tried again shortly.
                    Err(error) => *waiting = error.kind() != io::ErrorKind::WouldBlock,
                }
            }
        }
        None
    }
}
