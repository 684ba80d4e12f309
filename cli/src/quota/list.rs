//! `penstock quota list`.

use anyhow::Result;
use penstock_client::Client;
use penstock_core::access::{EntityType, QuotaType};
use serde_json::{Value, json};

use super::entity::EntityFlags;
use super::{show_limit, to_json};
use crate::output::{Output, or_dash, table};

pub fn run(flags: &EntityFlags, client: &mut Client, output: Output) -> Result<()> {
    let (mut quotas, wanted) = (client.quotas()?, flags.filter());
    quotas.retain(|it, _| wanted.0.iter().all(|(party, name)| it.0.get(party) == Some(name)));
    let rows = quotas.iter().map(|(entity, limits)| {
        let name =
            |party| or_dash(entity.0.get(&party).map(|it| it.as_deref().unwrap_or("(default)")));
        let limit = |rate| or_dash(limits.get(&rate).map(|limit| show_limit(rate, *limit)));
        let ([user, id, ip], [produce, fetch, connections]) =
            (EntityType::ALL.map(name), QuotaType::ALL.map(limit));
        [user, id, ip, produce, fetch, connections]
    });
    let each = quotas.iter().map(|(entity, limits)| to_json(entity, limits));
    output.show(
        &table(["USER", "CLIENT-ID", "IP", ">PRODUCE", ">FETCH", ">CONNECTIONS"], rows),
        &json!({ "quotas": Value::from_iter(each) }),
    )
}
