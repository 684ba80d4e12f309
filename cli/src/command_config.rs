//! Kafka's `--command-config` file, which says how to secure a client's connections.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use penstock_client::Dialer;
use penstock_config::{Outgoing, parse_properties, read_whole, resolve_for_client, shown_key};
use penstock_core::metadata::Overrides;

use crate::output::{print_stderr, printable};
use crate::settings::{ThisHost, variables};

const VARIABLE: &str = "PENSTOCK_COMMAND_CONFIG";

#[derive(clap::Args)]
pub struct CommandConfig {
    /// Kafka client properties, for TLS and SASL [env: PENSTOCK_COMMAND_CONFIG]
    #[arg(long, global = true, display_order = 100, value_name = "FILE")]
    command_config: Option<PathBuf>,
}

impl CommandConfig {
    /// Whether the file was named by the flag rather than by the environment variable.
    pub fn is_from_flag(&self) -> bool {
        self.command_config.is_some()
    }

    pub fn path(&self) -> Option<PathBuf> {
        let inherited = || std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        self.command_config.clone().or_else(|| inherited().map(PathBuf::from))
    }

    /// The dialer that the file describes, or a plaintext dialer if there is no file.
    pub fn dialer(&self) -> Result<Dialer> {
        let Some(path) = self.path() else { return Ok(Dialer::default()) };
        let (source, name) =
            (if self.is_from_flag() { "--command-config" } else { VARIABLE }, path.display());
        let bytes = File::open(&path)
            .and_then(read_whole)
            .with_context(|| format!("cannot read {name} ({source})"))?;
        let properties = parse_properties(&bytes)
            .map_err(|error| anyhow!("{name}, line {}: {error}", error.line))?;
        dialer_of(&properties.into_iter().map(|it| (it.key, it.value)).collect(), &path)
    }
}

/// Builds a dialer from client properties. `path` names their file in messages.
pub fn dialer_of(properties: &Overrides, path: &Path) -> Result<Dialer> {
    let about = |problem: String| anyhow!("{}: {problem}", path.display());
    let warn = |text: &str| print_stderr(&format!("warning: {}: {text}", path.display()));
    let properties = &resolve_for_client(properties, &variables(), &ThisHost).map_err(about)?;
    let (outgoing, unused) = Outgoing::for_client(properties).map_err(about)?;
    if !unused.is_empty() {
        let keys: Vec<_> = unused.into_iter().map(shown_key).map(printable).collect();
        warn(&format!("no effect here: {}", keys.join(", ")));
    }
    for (prefix, is_used) in
        [("ssl.", outgoing.tls.is_some()), ("sasl.", outgoing.credentials.is_some())]
    {
        if !is_used && properties.keys().any(|key| key.starts_with(prefix)) {
            warn(&format!("its {prefix}* settings have no effect under its security.protocol"));
        }
    }
    Dialer::new(&outgoing).map_err(about)
}
