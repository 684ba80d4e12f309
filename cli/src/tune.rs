//! `penstock tune`.

use anyhow::{Result, ensure};
use penstock_client::units::counted;
use penstock_tuning::tune::{self, Status, Step};
use serde_json::{Value, json};

use crate::host::Target;
use crate::output::{Output, or_dash, table};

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
    let state = tune::state_path(&root).display().to_string();
    let changes = Value::from_iter(steps.iter().map(step_json));
    let json = json!({ "action": action, "state_file": state, "changes": changes });
    args.output.show(&text(&args, &steps, &state), &json)?;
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
        (false, _) => format!("Nothing was changed. As root, `{apply}` makes these changes.\n"),
        (true, 0) => return text + "Nothing was changed.",
        (true, _) => format!(
            "Changed {settings}. The old values are in {state}.\n`{revert}` restores them.\n"
        ),
    };
    text + &format!(
        "The changes do not survive a reboot. To make them at each start, add this to the node's \
         systemd unit:\n  ExecStartPre=-+{apply}"
    )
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
