//! The mount table of this process.

use std::path::Path;

use anyhow::Result;
use procfs::process::MountInfo;

use crate::Root;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The device number, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of the filesystem that appears at `point`.
    pub subtree: String,
    pub point: String,
    pub kind: String,
    pub source: String,
    /// The mount's own options, followed by the superblock's.
    options: Vec<String>,
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|set| set == option)
    }

    fn parse(line: &str) -> Option<Self> {
        let info = MountInfo::from_line(line).ok()?;
        let options = info.mount_options.into_iter().chain(info.super_options);
        let option = |(name, value): (String, Option<String>)| {
            value.map(|value| format!("{name}={value}")).unwrap_or(name)
        };
        Some(Self {
            device: info.majmin,
            subtree: unescape(&info.root),
            point: unescape(&info.mount_point.to_string_lossy()),
            kind: info.fs_type,
            source: unescape(&info.mount_source.unwrap_or_default()),
            options: options.map(option).collect(),
        })
    }
}

fn unescape(field: &str) -> String {
    let codes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    codes.iter().fold(field.into(), |text, (code, plain)| text.replace(code, plain))
}

pub fn read(root: &Root) -> Result<Vec<Mount>> {
    Ok(root.read("/proc/self/mountinfo")?.lines().filter_map(Mount::parse).collect())
}

/// The mount that holds a path. Of two mounts at one point, the later hides the earlier.
pub fn holding<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_on_the_deepest_and_latest_mount_above_it() {
        let table = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
                     2 1 8:2 / /my\\040data rw shared:1 master:2 - xfs /dev/sda2 rw\n\
                     not a mount\n\
                     3 2 0:9 / /my\\040data rw - tmpfs none rw";
        let mounts: Vec<_> = table.lines().filter_map(Mount::parse).collect();
        for (path, kind) in [("/var", "ext4"), ("/my data/a", "tmpfs"), ("/my database", "ext4")] {
            assert_eq!(holding(&mounts, Path::new(path)).unwrap().kind, kind, "{path}");
        }
    }
}
