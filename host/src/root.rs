//! The tree that holds `/proc` and `/sys`: the host's own, or a directory that stands in for it.
//!
//! Under a stand-in, the kernel resolves each path as if that directory were `/`, so no symbolic
//! link or `..` leads outside. Writes through a mount or a hard link are rejected, since they
//! might.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{Mode, mkdirat};

/// The most that is read of one file. `/proc/interrupts` on the largest machines is a fraction of
/// this.
const MAX_FILE_BYTES: u64 = 64 << 20;

pub struct Root {
    stand_in: Option<(File, PathBuf)>,
}

impl Root {
    pub fn host() -> Self {
        Self { stand_in: None }
    }

    pub fn at(dir: &Path) -> Result<Self> {
        let open = || {
            let handle = Self::host().open(dir, OFlag::O_DIRECTORY)?;
            let root = Self { stand_in: Some((handle, dir.canonicalize()?)) };
            root.open(Path::new("/"), OFlag::O_PATH).context("openat2 is refused")?;
            anyhow::Ok(root)
        };
        open().with_context(|| format!("cannot use {} as the root", dir.display()))
    }

    pub fn is_host(&self) -> bool {
        self.stand_in.is_none()
    }

    /// Converts a path in the tree to the real path, for messages.
    pub fn shown(&self, path: &str) -> PathBuf {
        let inside = |(_, top): &(_, PathBuf)| top.join(path.trim_start_matches('/'));
        self.stand_in.as_ref().map_or(path.into(), inside)
    }

    fn open(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        self.open_with(path, flags, ResolveFlag::empty())
    }

    fn open_to_change(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        self.open_with(path, flags, ResolveFlag::RESOLVE_NO_XDEV)
    }

    fn open_with(&self, path: &Path, flags: OFlag, rules: ResolveFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_CLOEXEC;
        let Some((top, _)) = &self.stand_in else {
            return Ok(fcntl::open(path, flags, Mode::empty())?.into());
        };
        let rules = rules | ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let open = || fcntl::openat2(top, path, OpenHow::new().flags(flags).resolve(rules));
        // A rename anywhere on the machine while `..` is resolved makes `openat2` fail with
        // `EAGAIN`.
        let mut tries = std::iter::repeat_with(open).take(100);
        match tries.find(|tried| !matches!(tried, Err(Errno::EAGAIN))) {
            Some(Err(Errno::EXDEV)) => Err(io::Error::other("it is on a mount inside the root")),
            opened => Ok(opened.unwrap_or(Err(Errno::EAGAIN))?.into()),
        }
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.open(path.as_ref(), OFlag::O_PATH).is_ok()
    }

    /// The path in the tree with every link followed.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let Some((_, top)) = &self.stand_in else { return path.as_ref().canonicalize() };
        let outside = fs::read_link(by_descriptor(&self.open(path.as_ref(), OFlag::O_PATH)?))?;
        Ok(Path::new("/").join(outside.strip_prefix(top).map_err(io::Error::other)?))
    }

    /// The names in a directory, with `cpu2` before `cpu10`. An unreadable directory counts as
    /// empty.
    pub fn list(&self, dir: &str) -> Vec<String> {
        let handle = self.open(Path::new(dir), OFlag::O_DIRECTORY);
        let entries = handle.and_then(|handle| fs::read_dir(by_descriptor(&handle)));
        let entries = entries.into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// A file's text, trimmed, or `None` if there is no such file.
    pub fn read_if_any(&self, path: &str) -> Result<Option<String>> {
        let read = || {
            let file = plain(self.open(Path::new(path), OFlag::O_NONBLOCK)?)?;
            let mut bytes = Vec::new();
            file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).trim().to_string())
        };
        match read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some).with_context(|| format!("cannot read {path}")),
        }
    }

    pub fn read(&self, path: &str) -> Result<String> {
        self.read_if_any(path)?.ok_or_else(|| anyhow!("there is no {path}"))
    }

    /// Parses a file of `/proc`.
    pub(crate) fn parse<T: procfs::FromRead>(&self, path: &str) -> Result<T> {
        T::from_read(self.read(path)?.as_bytes()).map_err(|_| anyhow!("{path} is malformed"))
    }

    pub fn number<T: FromStr>(&self, path: &str) -> Result<T> {
        self.read(path)?.parse().map_err(|_| anyhow!("{path} does not hold a number"))
    }

    /// Reads a kernel setting in the form that would be written. For `a [b] c`, that is the
    /// selected `b`.
    pub fn value(&self, path: &str) -> Result<String> {
        let text = self.read(path)?;
        let chosen = text.split_once('[').and_then(|(_, rest)| rest.split_once(']'));
        let words: Vec<_> = chosen.map_or(&*text, |(word, _)| word).split_whitespace().collect();
        ensure!(!words.is_empty(), "{path} is empty");
        Ok(words.join(" "))
    }

    /// Whether a file that lists choices has this one.
    pub fn offers(&self, path: &str, choice: &str) -> Result<bool> {
        Ok(self.read(path)?.split_whitespace().any(|word| word.trim_matches(['[', ']']) == choice))
    }

    /// Writes a kernel setting. A missing file is never created.
    pub fn write(&self, path: &str, value: &str) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let mut file = plain(self.open_to_change(Path::new(path), flags)?)?;
        let line = format!("{value}\n");
        if self.is_host() {
            return file.write_all(line.as_bytes());
        }
        if file.metadata()?.nlink() > 1 {
            return Err(io::Error::other("it has a hard link, which may be outside the root"));
        }
        file.write_all(line.as_bytes())?;
        file.set_len(line.len() as u64)
    }

    /// Opens a directory to make files in, creating it and its parents durably.
    pub fn create_dir(&self, path: &Path) -> io::Result<File> {
        let open = || self.open_to_change(path, OFlag::O_DIRECTORY);
        match (open(), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let parent = self.create_dir(parent)?;
                match mkdirat(&parent, name, Mode::from_bits_truncate(0o755)) {
                    Ok(()) | Err(Errno::EEXIST) => parent.sync_all().and_then(|()| open()),
                    Err(error) => Err(error.into()),
                }
            }
            (opened, _) => opened,
        }
    }
}

fn by_descriptor(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn plain(file: File) -> io::Result<File> {
    let is_plain = file.metadata()?.is_file();
    if is_plain { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}
