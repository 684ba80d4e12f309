//! When a machine's disks make work wait.

use penstock_core::{Millis, PartitionId};

use crate::environment::DiskWork;

/// The part of a machine's storage that hangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    /// The log directory with this index.
    Dir(usize),
    /// The jobs that use one partition's files. The partition's appends go on.
    Partition(PartitionId),
}

#[derive(Clone, Default)]
pub struct Hangs {
    all: Vec<(Scope, Millis)>,
    /// All work takes many times as long until this time.
    pub slow_until: Millis,
}

impl Hangs {
    pub fn add(&mut self, scope: Scope, until: Millis) {
        self.all.push((scope, until));
    }

    /// When the last hang ends.
    pub fn end(&self) -> Millis {
        self.all.iter().map(|hang| hang.1).fold(self.slow_until, Millis::max)
    }

    /// The earliest time at which `work` can be done.
    pub fn until(&self, work: &DiskWork) -> Millis {
        let (log_dir, partition) = match work {
            DiskWork::Write(_, log_dir, _) => (Some(*log_dir), None),
            DiskWork::Job(job) => (job.log_dir, job.partition),
            DiskWork::Persist(..) => (Some(0), None),
        };
        let applies = |hang: &&(Scope, Millis)| match hang.0 {
            Scope::Everything => true,
            Scope::Dir(index) => log_dir == Some(index),
            Scope::Partition(id) => partition == Some(id),
        };
        self.all.iter().filter(applies).map(|hang| hang.1).max().unwrap_or(0)
    }
}
