//! Kafka's `--command-config` file, which says how to secure a client's connections.

use std::cell::OnceCell;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use penstock_client::Dialer;
use penstock_config::{Outgoing, parse_properties, read_whole, resolve_for_client, shown_key};
use penstock_core::metadata::Overrides;

use crate::output::{print_stderr, printable};
use crate::settings::{ThisHost, variables};

const SCHEMA_REGISTRY: &str = "schema.registry.url";
const VARIABLE: &str = "PENSTOCK_COMMAND_CONFIG";

#[derive(clap::Args)]
pub struct CommandConfig {
    /// Kafka client properties, for TLS and SASL [env: PENSTOCK_COMMAND_CONFIG]
    #[arg(long, global = true, display_order = 100, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// The file may be a pipe, which can be read only once.
    #[arg(skip)]
    properties: OnceCell<Overrides>,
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
        self.read()?
            .map_or(Ok(Dialer::default()), |(properties, path)| dialer_of(properties, &path))
    }

    pub fn schema_registry(&self) -> Result<Option<String>> {
        let Some((properties, path)) = self.read()? else { return Ok(None) };
        let resolved = resolve_for_client(properties, &variables(), &ThisHost);
        let resolved = resolved.map_err(|problem| anyhow!("{}: {problem}", path.display()))?;
        Ok(resolved.get(SCHEMA_REGISTRY).filter(|url| !url.trim().is_empty()).cloned())
    }

    /// The file's properties and its path, if there is a file.
    fn read(&self) -> Result<Option<(&Overrides, PathBuf)>> {
        let Some(path) = self.path() else { return Ok(None) };
        if let Some(properties) = self.properties.get() {
            return Ok(Some((properties, path)));
        }
        let source = if self.is_from_flag() { "--command-config" } else { VARIABLE };
        let properties = read_properties(&path, source)?;
        Ok(Some((self.properties.get_or_init(|| properties), path)))
    }
}

/// `source` is the flag or the variable that named the file.
pub fn read_properties(path: &Path, source: &str) -> Result<Overrides> {
    let name = path.display();
    let bytes = File::open(path)
        .and_then(read_whole)
        .with_context(|| format!("cannot read {name} ({source})"))?;
    let properties = parse_properties(&bytes)
        .map_err(|error| anyhow!("{name}, line {}: {error}", error.line))?;
    Ok(properties.into_iter().map(|it| (it.key, it.value)).collect())
}

/// Builds a dialer from client properties. `path` names their file in messages.
pub fn dialer_of(properties: &Overrides, path: &Path) -> Result<Dialer> {
    let (outgoing, _) = security_of(properties, path)?;
    Dialer::new(&outgoing).map_err(|problem| anyhow!("{}: {problem}", path.display()))
}

/// Reads the TLS and SASL settings of client properties, and warns of the rest. Also returns those
/// settings as properties, with their placeholders filled in.
pub fn security_of(properties: &Overrides, path: &Path) -> Result<(Outgoing, Overrides)> {
    let about = |problem: String| anyhow!("{}: {problem}", path.display());
    let warn = |text: &str| print_stderr(&format!("warning: {}: {text}", path.display()));
    let properties = &resolve_for_client(properties, &variables(), &ThisHost).map_err(about)?;
    let (outgoing, mut unused) = Outgoing::for_client(properties).map_err(about)?;
    let mut used = properties.clone();
    unused.iter().for_each(|key| _ = used.remove(*key));
    unused.retain(|key| *key != SCHEMA_REGISTRY);
    if !unused.is_empty() {
        let keys: Vec<_> = unused.into_iter().map(shown_key).map(printable).collect();
        warn(&format!("no effect here: {}", keys.join(", ")));
    }
    for (prefix, is_used) in
        [("ssl.", outgoing.tls.is_some()), ("sasl.", outgoing.credentials.is_some())]
    {
        if !is_used && properties.keys().any(|key| key.starts_with(prefix)) {
            warn(&format!("its {prefix}* settings have no effect under its security.protocol"));
            used.retain(|key, _| !key.starts_with(prefix));
        }
    }
    Ok((outgoing, used))
}
