//! Hands the settings loader what it may not read itself: the file, variables and host name.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use penstock_core::settings::{self, Inputs, Loaded, read_whole};

pub fn load(file: Option<&Path>, overrides: &[(String, String)]) -> Result<Loaded> {
    let read = |path: &Path| {
        let name = path.display().to_string();
        let bytes =
            File::open(path).and_then(read_whole).with_context(|| format!("cannot read {name}"))?;
        anyhow::Ok((name, bytes))
    };
    let file = file.map(read).transpose()?;
    let env: Vec<_> = std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect();
    let host_name = nix::unistd::gethostname().context("cannot read the host name")?;
    Ok(settings::load(Inputs {
        file: file.as_ref().map(|(name, bytes)| (name.as_str(), bytes.as_slice())),
        env: &env,
        overrides,
        host_name: &host_name.to_string_lossy(),
    })?)
}

/// The id to format empty directories with, as in Kafka's container image.
pub fn cluster_id() -> Option<String> {
    let id = std::env::var_os("CLUSTER_ID")?;
    Some(id.to_string_lossy().trim().to_string()).filter(|id| !id.is_empty())
}

/// Reads the value of `--override`.
pub fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it must be KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
