//! The `--json` result file, which holds one run by itself or several under `runs`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{FORMAT_VERSION, Run};
use crate::text_file;

#[derive(Deserialize)]
struct Envelope {
    format_version: u32,
    runs: Option<Vec<serde_json::Value>>,
}

pub fn to_json(runs: &[Run]) -> Result<String> {
    if let [run] = runs {
        return Ok(serde_json::to_string_pretty(run)?);
    }
    let runs = serde_json::to_value(runs)?;
    Ok(format!("{:#}", json!({ "format_version": FORMAT_VERSION, "runs": runs })))
}

/// Reads a result file, which must hold at least one run.
pub fn read_runs(path: &Path) -> Result<Vec<Run>> {
    let text = text_file::read(path)?;
    let parse = || {
        let Envelope { format_version, runs } = serde_json::from_str(&text)?;
        ensure!(
            format_version == FORMAT_VERSION,
            "it has format_version {format_version}, and this release reads {FORMAT_VERSION}"
        );
        let runs: Vec<Run> = match runs {
            Some(runs) => runs.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?,
            None => vec![serde_json::from_str(&text)?],
        };
        ensure!(!runs.is_empty(), "it holds no run");
        runs.iter().try_for_each(|run| run.settings.check_result())?;
        Ok(runs)
    };
    parse()
        .with_context(|| format!("{} is not the output of `penstock bench --json`", path.display()))
}
