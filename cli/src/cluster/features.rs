//! `penstock cluster features` and `penstock cluster upgrade`.

use anyhow::Result;
use penstock_client::{Client, NodeFeatures};
use serde_json::{Value, json};

use crate::confirmation::PlanFlags;
use crate::output::{Output, commas, labelled, or_dash, table};

fn roles(node: &NodeFeatures) -> Vec<&'static str> {
    let roles = [(node.is_broker, "broker"), (node.is_controller, "controller")];
    roles.into_iter().filter_map(|(has, role)| has.then_some(role)).collect()
}

fn state(node: &NodeFeatures) -> &'static str {
    if node.is_up { "up" } else { "down" }
}

pub fn show(client: &mut Client, output: Output) -> Result<()> {
    let features = client.features()?;
    let rows = features.nodes.iter().map(|node| {
        [node.id.to_string(), commas(roles(node)), state(node).into(), or_dash(node.newest_level)]
    });
    let level = labelled([("Feature level", features.level.to_string())]);
    let text = format!("{level}\n\n{}", table([">NODE", "ROLES", "STATE", ">MAX LEVEL"], rows));
    let nodes = features.nodes.iter().map(|node| {
        json!({
            "id": node.id,
            "roles": roles(node),
            "state": state(node),
            "max_level": node.newest_level,
        })
    });
    output.show(&text, &json!({ "level": features.level, "nodes": Value::from_iter(nodes) }))
}

pub fn upgrade(plan_flags: &PlanFlags, client: &mut Client, output: Output) -> Result<()> {
    let features = client.features()?;
    let (from, to) = (features.level, features.newest_level());
    let json = json!({ "from": from, "to": to, "dry_run": plan_flags.dry_run });
    if from == to {
        let done =
            format!("The cluster is at feature level {to}, the highest that its nodes support.");
        return output.show(&done, &json);
    }
    client.raise_level(to, true)?;
    let plan = format!(
        "The feature level rises from {from} to {to}. It cannot be lowered, so no node can go back \
         to a release that does not support level {to}."
    );
    if plan_flags.approve(output, &plan, Some("Raise the feature level?"))? {
        client.raise_level(to, false)?;
    }
    output.show(plan_flags.closing(&format!("The cluster is at feature level {to}.")), &json)
}
