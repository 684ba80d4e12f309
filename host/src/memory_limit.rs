//! A temporary cgroup that limits the memory of the processes put in it, page cache included.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::Root;
use crate::cgroup::Cgroup;

/// Dropping it removes the cgroup, whose processes must have ended.
pub struct MemoryLimit {
    dir: PathBuf,
}

impl MemoryLimit {
    pub fn new(bytes: u64) -> Result<Self> {
        let root = Root::host();
        let Cgroup { is_v2, dirs, .. } = Cgroup::find(&root, "memory")?;
        // Under version 2, only the root cgroup may have both processes and children with limits.
        let parent = dirs.get(usize::from(is_v2)).unwrap_or(&dirs[0]);
        let dir = PathBuf::from(format!("{parent}/penstock-{}", std::process::id()));
        fs::create_dir(&dir).with_context(|| format!("cannot make a cgroup in {parent}"))?;
        let limit = Self { dir };
        limit.write(if is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes)?;
        Ok(limit)
    }

    /// Moves a process in. The memory that it already has stays charged where it was.
    pub fn add(&self, pid: i32) -> Result<()> {
        self.write("cgroup.procs", pid)
    }

    fn write(&self, file: &str, value: impl ToString) -> Result<()> {
        let path = self.dir.join(file);
        fs::write(&path, value.to_string())
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.dir);
    }
}
