//! `penstock acl`: lists, adds and removes ACLs.

mod flags;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::units::counted;
use penstock_core::access::{Acl, PatternType};
use serde_json::{Value, json};

use crate::confirmation::PlanFlags;
use crate::output::{Output, cells, table, word};
use crate::remote::RemoteCommand;
use flags::AclFlags;
pub use flags::parse_host;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List all ACLs, or those that apply to what the flags name
    List(AclFlags),
    /// Allow or deny operations on resources
    Add(AclFlags),
    /// Remove the allow ACLs that match every flag, or with --deny the deny ACLs
    Remove(Removal),
}

#[derive(clap::Args)]
pub struct Removal {
    #[command(flatten)]
    flags: AclFlags,
    /// Succeed even if no ACL matches
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    match command {
        Command::List(flags) => {
            let acls = flags.applicable(remote.connect()?.acls()?)?;
            output.show(&text(&acls), &json!({ "acls": to_json(&acls) }))
        }
        Command::Add(flags) => {
            let acls = flags.acls()?;
            remote.connect()?.add_acls(&acls)?;
            let text = format!("{}\n\nAdded {}.", text(&acls), counted(acls.len(), "ACL"));
            output.show(&text, &json!({ "added": to_json(&acls) }))
        }
        Command::Remove(args) => remove(args, &mut remote.connect()?, output),
    }
}

fn remove(args: Removal, client: &mut Client, output: Output) -> Result<()> {
    let acls = args.flags.matching(client.acls()?)?;
    ensure!(
        args.if_exists || !acls.is_empty(),
        "no ACL matches. A deny ACL needs --deny, and a prefix needs --prefix"
    );
    let count = counted(acls.len(), "ACL");
    if !acls.is_empty()
        && args.plan_flags.approve(output, &text(&acls), Some(&format!("Remove {count}?")))?
    {
        client.remove_acls(&acls)?;
    }
    let json = json!({ "dry_run": args.plan_flags.dry_run, "removed": to_json(&acls) });
    output.show(args.plan_flags.closing(&format!("Removed {count}.")), &json)
}

fn text(acls: &[Acl]) -> String {
    let rows = acls.iter().map(|Acl { pattern, rule }| {
        let mark = if pattern.kind == PatternType::Prefixed { " (prefix)" } else { "" };
        let (permission, operation) = (word(rule.permission), word(rule.operation));
        let (resource, name) = (word(pattern.resource), pattern.name.clone() + mark);
        cells([&rule.principal, &permission, &operation, &resource, &name, &rule.host])
    });
    table(["PRINCIPAL", "PERMISSION", "OPERATION", "RESOURCE", "NAME", "HOST"], rows)
}

pub fn to_json(acls: &[Acl]) -> Value {
    Value::from_iter(acls.iter().map(|Acl { pattern, rule }| {
        json!({
            "principal": rule.principal,
            "permission": word(rule.permission),
            "operation": word(rule.operation),
            "resource": word(pattern.resource),
            "name": pattern.name,
            "pattern": word(pattern.kind),
            "host": rule.host,
        })
    }))
}
