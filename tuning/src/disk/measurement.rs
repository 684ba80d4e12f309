//! What one job measured, and the clock and histogram that measure it.

use std::io;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use nix::time::ClockId;
use penstock_host::check_interrupt;

#[derive(Clone, Debug, Default)]
pub struct Measurement {
    pub operations: u64,
    pub bytes: u64,
    /// The total time, including the syncs of buffered writes.
    pub elapsed: Duration,
    /// The CPU time of the thread that made the requests.
    pub cpu_time: Duration,
    pub p50: Duration,
    pub p99: Duration,
    pub max: Duration,
    /// The throughput of the same job in fio, if fio was run.
    pub fio_bytes_per_second: Option<f64>,
}

impl Measurement {
    pub fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.elapsed.as_secs_f64()
    }

    pub fn operations_per_second(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64()
    }

    /// This throughput divided by fio's.
    pub fn ratio_to_fio(&self) -> Option<f64> {
        self.fio_bytes_per_second.filter(|fio| *fio > 0.0).map(|fio| self.bytes_per_second() / fio)
    }

    /// Whether the requesting thread was too busy for the device to have been the limit.
    pub fn is_cpu_bound(&self) -> bool {
        self.cpu_time > self.elapsed.mul_f64(0.9)
    }
}

pub(super) struct Recorder {
    latencies_ns: Histogram<u64>,
    start: Instant,
    start_cpu_time: Duration,
    time_limit: Duration,
}

impl Recorder {
    pub fn start(time_limit: Duration) -> io::Result<Self> {
        let latencies_ns = Histogram::new(3).expect("three digits are within its range");
        Ok(Self { latencies_ns, start_cpu_time: cpu_time()?, start: Instant::now(), time_limit })
    }

    pub fn record(&mut self, latency: Duration) -> io::Result<()> {
        self.latencies_ns.record(latency.as_nanos() as u64).map_err(io::Error::other)
    }

    pub fn operations(&self) -> u64 {
        self.latencies_ns.len()
    }

    /// Whether the time is up, or the user has interrupted the profile.
    pub fn is_over(&self, now: Instant) -> bool {
        now - self.start >= self.time_limit || check_interrupt().is_err()
    }

    pub fn finish(self, block_bytes: u64) -> io::Result<Measurement> {
        let (elapsed, cpu_time) = (self.start.elapsed(), cpu_time()? - self.start_cpu_time);
        let [p50, p99, max] = [0.5, 0.99, 1.0]
            .map(|share| Duration::from_nanos(self.latencies_ns.value_at_quantile(share)));
        let (operations, fio_bytes_per_second) = (self.operations(), None);
        let bytes = operations * block_bytes;
        Ok(Measurement {
            operations,
            bytes,
            elapsed,
            cpu_time,
            p50,
            p99,
            max,
            fio_bytes_per_second,
        })
    }
}

fn cpu_time() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}
