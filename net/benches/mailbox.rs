//! A message to another core and its response, as between a connection's shard and a partition's.

use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use penstock_host::{ShardSettings, shard_cpus};
use penstock_net::{Doorbell, Driver, Limits, Mailbox, Reactor};

/// `false` tells the other side to stop.
type Inbox = Arc<Mailbox<bool>>;

struct Core {
    reactor: Reactor<std::fs::File>,
    inbox: Inbox,
    sleeps: bool,
}

impl Core {
    fn new(cpu: usize, inbox: Inbox, sleeps: bool) -> Self {
        let mut mask = CpuSet::new();
        mask.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &mask).unwrap();
        let limits = Limits::alone(0, 0);
        let driver = Driver::ring(Some(cpu)).unwrap();
        let reactor = Reactor::new(inbox.doorbell().clone(), limits, driver).unwrap();
        Self { reactor, inbox, sleeps }
    }

    fn receive(&mut self) -> bool {
        loop {
            if let Some(message) = self.inbox.drain().next() {
                return message;
            }
            match self.sleeps {
                true => self.reactor.wait(Duration::from_secs(1)),
                false => std::hint::spin_loop(),
            }
        }
    }
}

fn round_trip(criterion: &mut Criterion) {
    let cpus = shard_cpus(&ShardSettings { count: Some(2), ..Default::default() }).unwrap();
    let cpus: Vec<_> = cpus.iter().map(|it| it.cpu).collect();
    let (here, there) = (cpus[0], cpus[1]);
    if here == there {
        return eprintln!("skipped: a cross-core round trip needs two cores");
    }
    let mut group = criterion.benchmark_group("round-trip");
    for (name, sleeps) in [("sleeping", true), ("busy", false)] {
        let [ours, theirs] = [(); 2].map(|()| Arc::new(Mailbox::new(64, Doorbell::new().unwrap())));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut core = Core::new(there, theirs.clone(), sleeps);
                while core.receive() {
                    ours.post(true);
                }
            });
            let mut core = Core::new(here, ours.clone(), sleeps);
            group.bench_function(name, |b| {
                b.iter(|| {
                    theirs.post(true);
                    core.receive()
                });
            });
            theirs.post(false);
        });
    }
}

criterion_group!(benches, round_trip);
criterion_main!(benches);
