//! Shard threads, mailboxes and sockets. Nothing here knows what a frame means.

mod budget;
mod buffers;
mod close_cause;
mod dial;
mod driver;
mod epoll;
mod executor;
mod file_sender;
mod inbound;
mod listener;
mod mailbox;
mod outbound;
mod reactor;
mod ring;
mod thread_pool;
mod tls;

pub use budget::Budget;
pub use buffers::spare_address_space;
pub use close_cause::CloseCause;
pub use dial::Handshake;
pub use driver::Driver;
pub use executor::Executor;
pub use file_sender::FileSender;
pub use listener::{BoundSocket, ListenError, SocketOptions, bind, listen};
pub use mailbox::{Doorbell, Mailbox};
pub use outbound::Chunk;
pub use reactor::{ConnectionOptions, Detached, Event, Limits, PreAuthLimits, Reactor};
pub use ring::{RingRefused, check_io_uring};
pub use thread_pool::ThreadPool;
