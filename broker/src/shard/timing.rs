//! The end of a request's timing: its response waits for the socket, and then it is counted.

use std::collections::VecDeque;

use super::{Env, Origin};
use crate::metrics::{Stage, Stopwatch, api_name};

/// A socket that never quite empties has its oldest responses counted as sent.
const MAX_UNSENT: usize = 256;

/// One connection's responses that its socket has not taken all of.
#[derive(Default)]
pub(super) struct Unsent(VecDeque<Stopwatch>);

impl Unsent {
    pub fn push(&mut self, watch: Stopwatch, origin: &Origin, env: &mut Env) {
        if self.0.len() == MAX_UNSENT {
            self.0.drain(..1).for_each(|oldest| finish(oldest, origin, env));
        }
        self.0.push_back(watch);
    }

    pub fn sent(&mut self, origin: &Origin, env: &mut Env) {
        self.0.drain(..).for_each(|watch| finish(watch, origin, env));
    }
}

pub(super) fn finish(mut watch: Stopwatch, origin: &Origin, env: &mut Env) {
    watch.lap(Stage::Send, env.now_us);
    env.counts.request(&watch);
    if watch.worked_us() / 1000 >= env.node.config.slow_request_ms {
        env.counts.slow_requests[watch.longest() as usize] += 1;
        let client = String::from_utf8_lossy(&origin.client_id[..origin.client_id.len().min(100)]);
        let (api, address) = (api_name(watch.api), origin.address);
        env.complain(
            |log| &mut log.slow_requests,
            format_args!("a slow {api} request from client {client:?} at {address} took {watch}"),
        );
    }
}
