//! What the console knows of every broker. Each node samples its own traffic, and a node that serves
//! the console keeps a copy of each broker's samples, so that they outlast that broker.

mod history;
mod peers;
mod sampler;

pub(crate) use history::Rates;
pub(crate) use peers::{Peer, Peers};
pub(crate) use sampler::Sampler;
