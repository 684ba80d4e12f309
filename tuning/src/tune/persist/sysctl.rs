//! The settings of `/proc/sys`, as a file of sysctl.d(5).

use penstock_host::Root;

use super::file::Format;

const NAME: &str = "99-penstock.conf";
/// The directories of sysctl.d. A file hides those of its name in the later directories.
const DIRS: [&str; 4] =
    ["/etc/sysctl.d", "/run/sysctl.d", "/usr/local/lib/sysctl.d", "/usr/lib/sysctl.d"];
/// `sysctl --system` reads this file last of all.
const LAST_FILE: &str = "/etc/sysctl.conf";

pub const FORMAT: Format = Format {
    path: "sysctl.d/99-penstock.conf",
    preamble: "# Kernel parameters. `sysctl --system` applies them without a reboot.",
    setting_of: |line| assignment(line).map(|(key, _)| key),
};

pub fn line(key: &str, value: &str) -> String {
    format!("{key} = {value}")
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    line.split_once('=').map(|(key, value)| (key.trim().trim_start_matches('-'), value.trim()))
}

/// A warning for each file that is read after `tune`'s and gives `key` another value.
pub fn overrides(root: &Root, key: &str, value: &str) -> Vec<String> {
    let mut names: Vec<_> = DIRS.iter().flat_map(|dir| root.list(dir)).collect();
    names.retain(|name| name.ends_with(".conf") && name.as_str() > NAME);
    let paths = names
        .iter()
        .filter_map(|name| DIRS.iter().find_map(|dir| root.resolve(format!("{dir}/{name}")).ok()));
    let mut paths: Vec<_> = paths.chain(root.resolve(LAST_FILE)).collect();
    paths.sort();
    paths.dedup();
    let warnings = paths.iter().filter_map(|path| {
        let text = root.read(path.to_str()?).ok()?;
        let (_, other) =
            text.lines().filter_map(assignment).rfind(|(its, _)| its.replace('/', ".") == key)?;
        let differs = !other.split_whitespace().eq(value.split_whitespace());
        differs.then(|| format!("{} is read later, and sets {key} to {other}", path.display()))
    });
    warnings.collect()
}
