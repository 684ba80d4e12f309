//! Shard threads, mailboxes and sockets. Nothing here knows what a frame means.

mod buffers;
mod cpus;
mod dial;
mod executor;
mod file_sender;
mod helpers;
mod inbound;
mod listener;
mod mailbox;
mod outbound;
mod priority;
mod reactor;
mod ring;
mod signals;
mod tls;

pub use buffers::spare_address_space;
pub use cpus::shard_cpus;
pub use executor::{Parking, spawn_shard};
pub use file_sender::FileSender;
pub use helpers::Helpers;
pub use listener::{ListenError, SocketOptions, listen};
pub use mailbox::{Doorbell, Mailbox};
pub use outbound::Chunk;
pub use priority::{give_way, run_only_when_idle};
pub use reactor::{
    Appetite, CloseCause, ConnectionId, Event, Greeting, Limits, Probation, Reactor, Terms,
};
pub use ring::{RingRefused, check_io_uring};
pub use signals::stop_signals;
