//! The end of a request's timing: its response waits for the socket, and then it is counted.

use std::collections::VecDeque;

use crate::context::{Context, RequestContext, Warning};
use crate::metrics::{Stage, Stopwatch, api_name};

/// A socket that never quite empties has its oldest responses counted as sent.
const MAX_UNSENT: usize = 256;

/// One connection's responses that its socket has not taken all of.
#[derive(Default)]
pub(super) struct Unsent(VecDeque<Stopwatch>);

impl Unsent {
    pub fn push(&mut self, stopwatch: Stopwatch, client: &RequestContext, ctx: &mut Context) {
        if self.0.len() == MAX_UNSENT {
            self.0.drain(..1).for_each(|oldest| finish(oldest, client, ctx));
        }
        self.0.push_back(stopwatch);
    }

    pub fn sent(&mut self, client: &RequestContext, ctx: &mut Context) {
        self.0.drain(..).for_each(|stopwatch| finish(stopwatch, client, ctx));
    }
}

pub(super) fn finish(mut stopwatch: Stopwatch, client: &RequestContext, ctx: &mut Context) {
    stopwatch.lap(Stage::Send, ctx.now_us);
    ctx.counts.request(&stopwatch);
    if stopwatch.worked_us() / 1000 >= ctx.node.config.slow_request_ms {
        ctx.counts.slow_requests[stopwatch.longest() as usize] += 1;
        let id = String::from_utf8_lossy(&client.client_id[..client.client_id.len().min(100)]);
        let (api, address) = (api_name(stopwatch.api), client.address);
        let text =
            format_args!("a slow {api} request from client {id:?} at {address} took {stopwatch}");
        ctx.warn_throttled(Warning::SlowRequest, text);
    }
}
