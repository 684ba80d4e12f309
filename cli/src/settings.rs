//! Gives the settings loader the files, environment variables and host names that it cannot read
//! itself.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use dns_lookup::{AddrInfoHints, getaddrinfo};
use penstock_config::{Host, Inputs, Loaded, Notice, read_whole};

pub struct ThisHost;

impl Host for ThisHost {
    /// The name that `hostname --fqdn` prints, unless that is `localhost`, which other machines
    /// cannot use.
    fn name(&self) -> String {
        let own = nix::unistd::gethostname().expect("the buffer fits any host name");
        let own = own.to_string_lossy();
        let hints = AddrInfoHints { flags: nix::libc::AI_CANONNAME, ..AddrInfoHints::default() };
        let found = getaddrinfo(Some(&own), None, Some(hints)).into_iter().flatten();
        let full = found.flatten().find_map(|address| address.canonname);
        full.filter(|it| it.contains('.') && !it.starts_with("localhost")).unwrap_or(own.into())
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        File::open(path).and_then(read_whole)
    }

    fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(dns_lookup::lookup_host(name)?.collect())
    }
}

pub fn variables() -> Vec<(String, String)> {
    let text = |raw: std::ffi::OsString| raw.to_string_lossy().into();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

/// Loads a node's settings. On a failure, the notices are logged before the error is returned.
pub fn load(file: Option<&Path>, overrides: &[(String, String)]) -> Result<Loaded> {
    let read = |path: &Path| {
        let name = path.display().to_string();
        let bytes = ThisHost.read(path).with_context(|| format!("cannot read {name}"))?;
        anyhow::Ok((name, bytes))
    };
    let file = file.map(read).transpose()?;
    let loaded = penstock_config::load(Inputs {
        file: file.as_ref().map(|(name, bytes)| (name.as_str(), bytes.as_slice())),
        env: &variables(),
        overrides,
        host: &ThisHost,
    });
    Ok(loaded.inspect_err(|error| log(&error.notices))?)
}

pub fn log(notices: &[Notice]) {
    for notice in notices {
        match notice {
            Notice::Warning(text) => tracing::warn!("{text}"),
            Notice::Note(text) => tracing::info!("{text}"),
        }
    }
}

/// The id to format empty directories with, as in Kafka's container images.
pub fn cluster_id() -> Option<String> {
    let ids = ["CLUSTER_ID", "KAFKA_KRAFT_CLUSTER_ID"].into_iter().filter_map(std::env::var_os);
    ids.map(|id| id.to_string_lossy().trim().to_string()).find(|id| !id.is_empty())
}

/// Reads the value of `--override`.
pub fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it must be KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
