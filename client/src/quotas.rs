//! Reads and changes client quotas. Kafka's request time and controller mutation quotas are
//! ignored.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
};
use penstock_core::access::{Entity, EntityType, QuotaType};

use crate::{Client, Result, check, sole_result, text};

/// The quotas of one entity.
pub type Limits = BTreeMap<QuotaType, u64>;

fn read(response: &DescribeClientQuotasResponse) -> Result<BTreeMap<Entity, Limits>> {
    check(response.error_code, response.error_message.as_ref(), "cannot list the quotas")?;
    let quotas = response.entries.iter().flatten().filter_map(|entry| {
        let parts = entry.entity.iter().map(|part| {
            let party = EntityType::ALL.into_iter().find(|it| it.name() == &*part.entity_type)?;
            Some((party, part.entity_name.as_deref().map(String::from)))
        });
        let limits = Limits::from_iter(entry.values.iter().filter_map(|limit| {
            let rate = QuotaType::ALL.into_iter().find(|it| it.name() == &*limit.key)?;
            Some((rate, limit.value as u64))
        }));
        let entity = Entity(parts.collect::<Option<_>>()?);
        (!limits.is_empty()).then_some((entity, limits))
    });
    Ok(quotas.collect())
}

impl Client {
    pub fn quotas(&mut self) -> Result<BTreeMap<Entity, Limits>> {
        self.retry(|client| read(&client.call_any(&DescribeClientQuotasRequest::default())?))
    }

    /// Sets each quota, or removes it if it has no value.
    pub fn alter_quota(
        &mut self,
        entity: &Entity,
        changes: &[(QuotaType, Option<u64>)],
    ) -> Result<()> {
        let parts = entity.0.iter().map(|(party, name)| {
            EntityData::default()
                .with_entity_type(text(party.name()))
                .with_entity_name(name.as_deref().map(text))
        });
        let ops = changes.iter().map(|(rate, limit)| {
            OpData::default()
                .with_key(text(rate.name()))
                .with_value(limit.unwrap_or(0) as f64)
                .with_remove(limit.is_none())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(ops.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        self.retry(|client| {
            let result = sole_result(client.call_any(&request)?.entries, entity)?;
            let subject = format_args!("cannot change the quota of {entity}");
            check(result.error_code, result.error_message.as_ref(), subject)
        })?;
        self.await_propagation(|client, broker| {
            let mut all = read(&client.call(broker, &DescribeClientQuotasRequest::default())?)?;
            let seen = all.remove(entity).unwrap_or_default();
            Ok(changes.iter().all(|(rate, limit)| seen.get(rate) == limit.as_ref()))
        });
        Ok(())
    }
}
