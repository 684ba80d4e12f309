//! `penstock tune`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use penstock_client::units::counted;
use penstock_tuning::quoted;
use penstock_tuning::tune::{self, Persisted, Status, Step, UNIT_NAME};
use serde_json::{Value, json};

use crate::host::Target;
use crate::output::{Output, or_dash, printable, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Make the changes, after saving the old values. They last until a reboot
    #[arg(long)]
    apply: bool,
    /// Restore the values that were there before the first --apply
    #[arg(long, conflicts_with = "apply")]
    revert: bool,
    /// Write the changes as sysctl.d, udev and systemd files, which outlive a reboot once they are
    /// in /etc. DIR is laid out as /etc is
    #[arg(long, value_name = "DIR", conflicts_with = "revert")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let mut steps = Vec::new();
    let (action, root, outcome) = if args.revert {
        let root = args.target.root()?;
        let outcome = tune::revert(&root, &mut steps);
        ("revert", root, outcome)
    } else {
        let host = args.target.host()?;
        steps = tune::plan(&host.examine());
        let outcome = if args.apply { tune::apply(&host.root, &mut steps) } else { Ok(()) };
        (if args.apply { "apply" } else { "plan" }, host.root, outcome)
    };
    if steps.iter().all(|step| step.status == Status::Planned)
        && let Err(error) = outcome
    {
        return Err(error.context("nothing was changed"));
    }
    let persisted = args.output_dir.as_ref().map(|dir| tune::persist(&root, &steps, dir));
    let (persisted, outcome) = match persisted.transpose() {
        Ok(persisted) => (persisted, outcome),
        Err(error) if args.apply => (None, outcome.and(Err(error))),
        Err(error) => return Err(error),
    };
    let state = tune::state_path(&root).display().to_string();
    let changes = Value::from_iter(steps.iter().map(step_json));
    let mut text = text(&args, &steps, &state);
    if let Some((dir, persisted)) = args.output_dir.as_ref().zip(persisted.as_ref()) {
        text = format!("{}\n\n{}", text.trim_end(), files_text(dir, persisted));
    }
    if args.revert {
        for file in tune::installed(&root) {
            text +=
                &format!("\n{} still applies at each boot, until you remove it.", file.display());
        }
    }
    let Persisted { files, warnings } = persisted.unwrap_or_default();
    let json = json!({
        "action": action,
        "state_file": state,
        "changes": changes,
        "files": Value::from_iter(files.iter().map(|file| file.to_string_lossy())),
        "warnings": warnings,
    });
    args.output.show(&text, &json)?;
    outcome?;
    let failed = steps.iter().filter_map(failure).count();
    ensure!(failed == 0, "{failed} of {} failed", counted(steps.len(), "change"));
    Ok(())
}

fn failure(step: &Step) -> Option<&str> {
    if let Status::Failed(cause) = &step.status { Some(cause) } else { None }
}

fn status(step: &Step) -> &'static str {
    match step.status {
        Status::Planned => "planned",
        Status::Changed => "changed",
        Status::Unneeded => "unneeded",
        Status::Failed(_) => "failed",
    }
}

fn text(args: &Args, steps: &[Step], state: &str) -> String {
    if steps.is_empty() {
        return match args.revert {
            true => "Nothing to restore: tune has no change in force since the last boot.".into(),
            false => {
                "Nothing to change. `penstock doctor` shows what tune cannot fix or see.".into()
            }
        };
    }
    let rows = steps.iter().map(|step| {
        let status = failure(step).map_or(status(step).into(), |cause| format!("FAILED: {cause}"));
        [step.id.into(), step.path.clone(), or_dash(step.from.as_ref()), step.to.clone(), status]
    });
    let mut text = table(["CHECK", "FILE", "FROM", "TO", "STATUS"], rows) + "\n\n";
    let changed = steps.iter().filter(|step| step.status == Status::Changed).count();
    let settings = counted(changed, "setting");
    let [apply, revert] = ["--apply", "--revert"].map(|flag| args.target.tune_command(Some(flag)));
    if args.revert {
        text += &format!("Restored {settings}.");
        if steps.iter().any(|step| failure(step).is_some()) {
            text += &format!(" Those that failed stay in {state}, for another try.");
        }
        return text;
    }
    text += &match (args.apply, changed) {
        (false, _) => format!("No setting was changed. As root, `{apply}` makes these changes.\n"),
        (true, 0) => return text + "Nothing was changed.",
        (true, _) => format!(
            "Changed {settings}. The old values are in {state}.\n`{revert}` restores them.\n"
        ),
    };
    if args.output_dir.is_none() {
        text += "The changes do not survive a reboot. --output-dir writes them as files that do.";
    }
    text
}

/// Lists the files that were written, and says how to install them.
fn files_text(dir: &Path, Persisted { files, warnings }: &Persisted) -> String {
    let mut lines = Vec::from_iter(files.iter().map(|file| format!("Wrote {}", file.display())));
    if files.is_empty() {
        lines.push("No file was written, since there is no setting to keep.".into());
    }
    lines.extend(warnings.iter().map(|warning| format!("Warning: {}.", printable(warning))));
    let mut commands = Vec::new();
    if !files.is_empty() && dir.canonicalize().is_ok_and(|dir| dir != Path::new("/etc")) {
        for file in files {
            let installed = Path::new("/etc").join(file.strip_prefix(dir).unwrap_or(file));
            let file = std::path::absolute(file).unwrap_or(file.clone());
            let (from, to) = (quoted(&file.to_string_lossy()), installed.display());
            commands.push(format!("  sudo install -D -m 644 {from} {to}"));
        }
    }
    if files.iter().any(|file| file.ends_with(UNIT_NAME)) {
        commands.push(format!("  sudo systemctl enable {UNIT_NAME}"));
    }
    if !commands.is_empty() {
        lines.push("\nAfter a review, this makes the files take effect at each boot:".into());
    }
    [lines, commands].concat().join("\n")
}

fn step_json(step: &Step) -> Value {
    json!({
        "id": step.id,
        "path": step.path,
        "from": step.from,
        "to": step.to,
        "status": status(step),
        "error": failure(step),
    })
}
