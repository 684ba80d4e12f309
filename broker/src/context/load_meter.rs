//! Measures one shard's load: over short windows for moving connections, and over longer periods
//! for moving replicas.

use penstock_core::Millis;

use super::Context;
use crate::load::{Load, Work};
use crate::metrics::{ClientRequests, Micros, Served};

#[derive(Default)]
pub(crate) struct LoadMeter {
    /// Counts the windows.
    pub window: u64,
    /// The load and the work of the last whole window.
    pub last: (Load, Work),
    work: Work,
    window_start: Sample,
    /// The work of this period that would stay on the shard if its replicas left.
    fixed_work: Work,
    period_start: Sample,
    /// The clients' requests that the node's pacer has been told of.
    reported: ClientRequests,
    /// The produces that leaders have told this shard's followers of, since the last window.
    pub leaders_produces: Served,
    /// The node's latest produces, to tell followers of, with the time at which they were counted.
    pub own_produces: Option<(Millis, Served)>,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    at_ms: Millis,
    cpu_us: Micros,
}

impl Sample {
    fn load_since(self, start: Self) -> Load {
        (self.cpu_us.saturating_sub(start.cpu_us) * 1000 / (self.at_ms - start.at_ms).max(1))
            as Load
    }
}

impl LoadMeter {
    pub fn new(at_ms: Millis) -> Self {
        let start = Sample { at_ms, cpu_us: 0 };
        Self { window_start: start, period_start: start, ..Self::default() }
    }

    /// Counts the work of a replica, or of a connection that would follow its replicas.
    pub fn add(&mut self, work: Work) {
        self.work += work;
    }

    /// Counts the work of a connection that uses several shards.
    pub fn add_fixed(&mut self, work: Work) {
        self.work += work;
        self.fixed_work += work;
    }

    /// Starts a new period, and returns the last one's load and fixed work.
    pub fn end_period(&mut self) -> (Load, Work) {
        let start = std::mem::replace(&mut self.period_start, self.window_start);
        (self.window_start.load_since(start), std::mem::take(&mut self.fixed_work))
    }
}

impl Context {
    /// Ends the window if that is due. `cpu_us` reads the thread's CPU time.
    #[inline]
    pub fn measure_load(&mut self, cpu_us: impl FnOnce() -> Micros) {
        let (meter, at_ms) = (&mut self.load, self.now.steady_ms);
        if at_ms < meter.window_start.at_ms + self.node.capacity.load_window_ms {
            return;
        }
        let end = Sample { at_ms, cpu_us: cpu_us() };
        let load = end.load_since(std::mem::replace(&mut meter.window_start, end));
        (meter.window, meter.last) = (meter.window + 1, (load, std::mem::take(&mut meter.work)));
        self.node.loads.set(self.out.shard, load);
        self.report_client_requests();
    }

    fn report_client_requests(&mut self) {
        let all = self.counts.client_requests();
        let before = std::mem::replace(&mut self.load.reported, all);
        let [produces, fetches] = std::array::from_fn(|kind| Served {
            requests: all[kind].requests - before[kind].requests,
            time_us: all[kind].time_us - before[kind].time_us,
        });
        let served = [produces, fetches, std::mem::take(&mut self.load.leaders_produces)];
        self.load.own_produces = self.node.pacer.observe(served, self.now.steady_ms);
    }
}
