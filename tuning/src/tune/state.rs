//! The file of original values, from before the first change. It is replaced atomically and
//! durably, under a lock.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use penstock_host::Root;
use serde::{Deserialize, Serialize};

use super::{explain, state_path};
use crate::host::check_that_tunes;

/// The state is kept out of `/var/lib/penstock`, which is a likely data directory and must hold
/// nothing else.
const DIR: &str = "/var/lib/penstock-tune";
const NAME: &str = "state.json";
const TEMPORARY_NAME: &str = "state.json.new";
const VERSION: u64 = 1;

/// The original value of each changed setting, by path.
pub type Originals = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct State {
    version: u64,
    boot_id: Option<String>,
    originals: Originals,
}

pub fn path() -> String {
    format!("{DIR}/{NAME}")
}

fn boot_id(root: &Root) -> Result<Option<String>> {
    root.read_if_any("/proc/sys/kernel/random/boot_id")
}

/// Loads the saved values. Values from an earlier boot are dropped, since the reboot undid the
/// changes and may have renumbered disks and interrupts. Only a caller that will save needs the lock.
pub fn load(root: &Root) -> Result<Originals> {
    let Some(text) = root.read_if_any(&path())? else { return Ok(Originals::new()) };
    let state =
        parse(&text).with_context(|| format!("cannot use {}", state_path(root).display()))?;
    let has_rebooted = state.boot_id.zip(boot_id(root)?).is_some_and(|(then, now)| then != now);
    Ok(if has_rebooted { Originals::new() } else { state.originals })
}

pub struct StateFile<'a> {
    root: &'a Root,
    dir: File,
    boot_id: Option<String>,
}

impl<'a> StateFile<'a> {
    pub fn lock(root: &'a Root) -> Result<Self> {
        let dir = root.create_dir(Path::new(DIR)).map_err(|cause| unwritable(root, &cause))?;
        match dir.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another `penstock tune` is running"),
            Err(TryLockError::Error(cause)) => return Err(unwritable(root, &cause)),
        }
        Ok(Self { root, dir, boot_id: boot_id(root)? })
    }

    /// Saves the values, or removes the file if there are none.
    pub fn save(&self, originals: &Originals) -> Result<()> {
        let saved = if originals.is_empty() { self.remove(NAME) } else { self.replace(originals) };
        saved.and_then(|()| self.dir.sync_all()).map_err(|cause| unwritable(self.root, &cause))
    }

    fn replace(&self, originals: &Originals) -> io::Result<()> {
        let (boot_id, originals) = (self.boot_id.clone(), originals.clone());
        let text = serde_json::to_string_pretty(&State { version: VERSION, boot_id, originals })?;
        // Creating the temporary file anew ensures that it is not a link to another file.
        self.remove(TEMPORARY_NAME)?;
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut temporary =
            File::from(openat(&self.dir, TEMPORARY_NAME, flags, Mode::from_bits_truncate(0o644))?);
        writeln!(temporary, "{text}")?;
        temporary.sync_all()?;
        Ok(renameat(&self.dir, TEMPORARY_NAME, &self.dir, NAME)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match unlinkat(&self.dir, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::ENOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

fn parse(text: &str) -> Result<State> {
    let document: serde_json::Value = serde_json::from_str(text).context("it is damaged")?;
    let version = document["version"].as_u64().context("it has no version")?;
    ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}");
    let state: State = serde_json::from_value(document).context("it is damaged")?;
    if let Some(path) = state.originals.keys().find(|path| check_that_tunes(path).is_none()) {
        bail!("it names {path:?}, which tune never changes");
    }
    Ok(state)
}

fn unwritable(root: &Root, cause: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}", state_path(root).display(), explain(cause))
}
