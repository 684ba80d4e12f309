//! A local cluster's directory, which holds only `node-N/` and `node-N.properties` for each node. A
//! directory with other contents is rejected and left untouched.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use penstock_config::parse_properties;
use penstock_core::Uuid;
use penstock_storage::data_dirs::{self, DataDirError, FormatOptions, InitialVoters};
use penstock_storage::disk::RealDisk;

use super::layout::{Layout, ROOT, data_dir, settings_file};
use crate::{settings, system_rng};

const IDENTITY: &str = "meta.properties";

/// Formats the nodes that are new or were wiped, writes every node's settings, and returns the
/// cluster's id.
pub fn prepare(layout: &Layout) -> Result<String> {
    let load = |id| Ok(settings::load(None, &layout.settings(id))?.config);
    let configs = layout.ids().map(load).collect::<Result<Vec<_>>>()?;
    check_contents(layout.nodes)?;
    let cluster_id = settings::cluster_id()
        .or_else(|| layout.ids().find_map(stored_cluster_id))
        .unwrap_or_else(|| Uuid::random(&mut system_rng()).to_string());
    let (initial_voters, credentials) = (InitialVoters::FromSettings, Vec::new());
    let options = FormatOptions { cluster_id, ignore_formatted: true, initial_voters, credentials };
    // The last node is formatted first, so that an interrupted start still records the cluster's
    // size.
    for config in configs.iter().rev() {
        match data_dirs::format(&RealDisk, config, &options, &mut system_rng()) {
            Err(DataDirError::Locked { path }) => bail!(
                "{} is locked by a running node. Stop it, or start from another directory with \
                 another --port",
                path.display()
            ),
            outcome => outcome?,
        };
    }
    for id in layout.ids() {
        let file = settings_file(id);
        write_settings(&file, &layout.settings(id))
            .with_context(|| format!("cannot write {file}"))?;
    }
    Ok(options.cluster_id)
}

/// The size of the local cluster that `dir` holds, if it holds one.
pub fn nodes_in(dir: &Path) -> Option<u16> {
    names_in(dir).ok()?.iter().filter_map(|name| node_of(name)).max()
}

fn node_of(name: &str) -> Option<u16> {
    name.strip_suffix(".properties").unwrap_or(name).strip_prefix("node-")?.parse().ok()
}

fn names_in(dir: &Path) -> std::io::Result<Vec<String>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect(),
    }
}

fn check_contents(nodes: u16) -> Result<()> {
    let names = names_in(ROOT.as_ref()).with_context(|| format!("cannot read {ROOT}"))?;
    ensure!(
        !names.iter().any(|name| name == IDENTITY),
        "{ROOT} holds a single node's data. Run `penstock start` without --nodes to use it. For a \
         cluster, remove it or start from another directory"
    );
    match nodes_in(ROOT.as_ref()) {
        Some(found) if found != nodes => bail!(
            "{ROOT} holds a cluster made with --nodes {found}, not {nodes}. Use that number, or \
             for a new cluster remove it or start from another directory"
        ),
        Some(_) => Ok(()),
        None => match names.iter().find(|name| *name != "lost+found") {
            Some(example) => bail!(
                "{ROOT} holds files that are no cluster's, such as {example}, so it is left \
                 untouched. Move them, or start from another directory"
            ),
            None => Ok(()),
        },
    }
}

/// The cluster id stored in a node's directory. An unreadable file is ignored here, and reported by
/// formatting.
fn stored_cluster_id(id: u16) -> Option<String> {
    let bytes = fs::read(Path::new(&data_dir(id)).join(IDENTITY)).ok()?;
    let found = parse_properties(&bytes).ok()?.into_iter().rfind(|it| it.key == "cluster.id")?;
    Some(found.value)
}

fn write_settings(file: &str, settings: &[(String, String)]) -> std::io::Result<()> {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
    let mut text = String::from("# Written anew by each `penstock start --nodes`.\n");
    for (key, value) in settings {
        text += &format!("{}={}\n", escape(key), escape(value));
    }
    // Only the owner may read the file, since an override may be a password.
    let mut options = fs::File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.open(file)?.write_all(text.as_bytes())
}
