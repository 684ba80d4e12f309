//! `penstock acl`: who may do what.

mod terms;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::units::counted;
use penstock_core::access::{Acl, PatternType};
use serde_json::{Value, json};

use crate::consent::Review;
use crate::output::{Output, table};
use crate::remote::Family;
use terms::{Terms, word};

pub type Args = Family<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List ACLs: all, or those that bear on what the flags name
    List(Terms),
    /// Allow or deny operations on resources
    Add(Terms),
    /// Remove the allowances that match every flag, or with --deny the denials
    Remove(Removal),
}

#[derive(clap::Args)]
pub struct Removal {
    #[command(flatten)]
    terms: Terms,
    /// Succeed even if none matches
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    review: Review,
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    match command {
        Command::List(terms) => {
            let acls = terms.bearing(remote.connect()?.acls()?)?;
            output.show(&text(&acls), &json!({ "acls": to_json(&acls) }))
        }
        Command::Add(terms) => {
            let acls = terms.acls()?;
            remote.connect()?.add_acls(&acls)?;
            let text = format!("{}\n\nAdded {}.", text(&acls), counted(acls.len(), "ACL"));
            output.show(&text, &json!({ "added": to_json(&acls) }))
        }
        Command::Remove(args) => remove(args, &mut remote.connect()?, output),
    }
}

fn remove(args: Removal, client: &mut Client, output: Output) -> Result<()> {
    let acls = args.terms.matching(client.acls()?)?;
    ensure!(
        args.if_exists || !acls.is_empty(),
        "no ACL matches. A denial needs --deny, and a prefix needs --prefix"
    );
    let count = counted(acls.len(), "ACL");
    if !acls.is_empty()
        && args.review.approve(output, &text(&acls), Some(&format!("Remove {count}?")))?
    {
        client.remove_acls(&acls)?;
    }
    let json = json!({ "dry_run": args.review.dry_run, "removed": to_json(&acls) });
    output.show(args.review.closing(&format!("Removed {count}.")), &json)
}

fn text(acls: &[Acl]) -> String {
    let rows = acls.iter().map(|Acl { pattern, rule }| {
        let mark = if pattern.kind == PatternType::Prefixed { " (prefix)" } else { "" };
        [
            rule.principal.clone(),
            word(rule.permission),
            word(rule.operation),
            word(pattern.resource),
            format!("{}{mark}", pattern.name),
            rule.host.clone(),
        ]
    });
    table(["PRINCIPAL", "PERMISSION", "OPERATION", "RESOURCE", "NAME", "HOST"], rows)
}

fn to_json(acls: &[Acl]) -> Value {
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
