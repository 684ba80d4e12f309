//! `penstock user list`.

use anyhow::Result;
use penstock_client::Client;
use serde_json::{Value, json};

use crate::output::{Output, commas, table};

pub fn run(client: &mut Client, output: Output) -> Result<()> {
    let users = client.users()?;
    let rows = users.iter().map(|(name, credentials)| {
        [name.clone(), commas(credentials.keys().map(|it| it.name())), commas(credentials.values())]
    });
    let each = users.iter().map(|(name, credentials)| super::to_json(name, credentials));
    output.show(
        &table(["USER", "MECHANISMS", "ITERATIONS"], rows),
        &json!({ "users": Value::from_iter(each) }),
    )
}
