//! The size and free space of this node's data directories.

use penstock_broker::Node;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct DataDir {
    pub path: String,
    pub total_bytes: u64,
    /// The free space, less the reserve if the directory holds partitions.
    pub free_bytes: u64,
}

/// Each log directory, and whether it hangs.
pub(crate) fn hung_dirs(node: &Node) -> Vec<(String, bool)> {
    let dirs = node.config.log_dirs.iter().enumerate().filter(|_| node.config.is_broker);
    let name = |path| Some(std::path::absolute(path).ok()?.display().to_string());
    dirs.filter_map(|(index, path)| Some((name(path)?, node.is_hung(index)))).collect()
}

/// The log directories and the metadata directory, leaving out any that cannot be measured.
pub(crate) fn data_dirs(node: &Node) -> Vec<DataDir> {
    let config = &node.config;
    let mut paths = if config.is_broker { config.log_dirs.clone() } else { Vec::new() };
    paths.extend(Some(config.metadata_log_dir.clone()).filter(|dir| !paths.contains(dir)));
    let measure = |path: &std::path::PathBuf| {
        let log_dir = config.log_dirs.iter().position(|dir| config.is_broker && dir == path);
        let has_logs = log_dir.is_some();
        if log_dir.is_some_and(|index| node.is_hung(index)) {
            return None;
        }
        let space = node.disk.space(path).ok()?;
        let free_bytes = if has_logs { space.usable_bytes() } else { space.free_bytes };
        let path = std::path::absolute(path).ok()?.display().to_string();
        Some(DataDir { path, total_bytes: space.total_bytes, free_bytes })
    };
    paths.iter().filter_map(measure).collect()
}
