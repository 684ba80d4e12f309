//! The flags that tell `doctor` and `tune` what to examine.

use std::path::PathBuf;

use anyhow::Result;
use penstock_host::Root;
use penstock_tuning::host::Host;
use penstock_tuning::quoted;

use crate::settings;

#[derive(clap::Args)]
pub struct Target {
    /// The node's server.properties, for its data directories, shards and socket settings
    file: Option<PathBuf>,
    /// A data directory to examine, in place of the file's. May be repeated
    #[arg(long, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
    /// Treat this directory as /, with its own proc, sys and data directories
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

impl Target {
    pub fn root(&self) -> Result<Root> {
        self.root.as_deref().map_or(Ok(Root::host()), Root::at)
    }

    pub fn host(&self) -> Result<Host> {
        let config = settings::load(self.file.as_deref(), &[])?.config;
        Host::new(self.root()?, config, &self.data_dir)
    }

    /// The `penstock tune` command for the same target, from any directory.
    pub fn tune_command(&self, flag: Option<&str>) -> String {
        let word = |path: &PathBuf| {
            quoted(&std::path::absolute(path).as_ref().unwrap_or(path).to_string_lossy())
        };
        let mut words = vec!["penstock tune".to_string()];
        words.extend(flag.map(String::from));
        words.extend(self.file.iter().map(word));
        words.extend(self.data_dir.iter().map(|dir| match self.root {
            Some(_) => format!("--data-dir {}", quoted(&dir.to_string_lossy())),
            None => format!("--data-dir {}", word(dir)),
        }));
        words.extend(self.root.iter().map(|dir| format!("--root {}", word(dir))));
        words.join(" ")
    }
}
