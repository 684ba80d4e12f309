//! Quotas as Kafka's protocol carries them: any name, and a value that may have a fraction.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
};
use penstock_core::access::{Entity, EntityType};

use crate::{Client, Result, check, sole_result, text};

/// The quotas of one entity, by Kafka's names for them.
pub type QuotaValues = BTreeMap<String, f64>;

fn read(response: &DescribeClientQuotasResponse) -> Result<BTreeMap<Entity, QuotaValues>> {
    check(response.error_code, response.error_message.as_ref(), "cannot list the quotas")?;
    let quotas = response.entries.iter().flatten().filter_map(|entry| {
        let parts = entry.entity.iter().map(|part| {
            let party = EntityType::ALL.into_iter().find(|it| it.name() == &*part.entity_type)?;
            Some((party, part.entity_name.as_deref().map(String::from)))
        });
        let values = entry.values.iter().map(|one| (one.key.to_string(), one.value));
        Some((Entity(parts.collect::<Option<_>>()?), values.collect()))
    });
    Ok(quotas.collect())
}

impl Client {
    pub fn quota_values(&mut self) -> Result<BTreeMap<Entity, QuotaValues>> {
        self.retry(|client| read(&client.call_any(&DescribeClientQuotasRequest::default())?))
    }

    /// Sets each quota, or removes it if it has no value. It does not wait for other brokers to
    /// show the change.
    pub fn alter_quota_values(
        &mut self,
        entity: &Entity,
        changes: &[(String, Option<f64>)],
        validate_only: bool,
    ) -> Result<()> {
        let parts = entity.0.iter().map(|(party, name)| {
            EntityData::default()
                .with_entity_type(text(party.name()))
                .with_entity_name(name.as_deref().map(text))
        });
        let ops = changes.iter().map(|(name, value)| {
            OpData::default()
                .with_key(text(name))
                .with_value(value.unwrap_or(0.0))
                .with_remove(value.is_none())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(ops.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let request = request.with_validate_only(validate_only);
        self.retry(|client| {
            let result = sole_result(client.call_any(&request)?.entries, entity)?;
            let subject = format_args!("cannot change the quota of {entity}");
            check(result.error_code, result.error_message.as_ref(), subject)
        })
    }

    /// Waits briefly until every broker's quotas pass `test`.
    pub fn await_quotas(&mut self, test: impl Fn(&BTreeMap<Entity, QuotaValues>) -> bool) {
        self.await_propagation(|client, broker| {
            Ok(test(&read(&client.call(broker, &DescribeClientQuotasRequest::default())?)?))
        });
    }
}
