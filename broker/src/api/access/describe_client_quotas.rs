//! DescribeClientQuotas, from this node's metadata.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use penstock_core::access::{Entity, EntityType, QuotaType};

use super::alter_client_quotas::{entity_name, entity_type};
use super::invalid;
use crate::api::prelude::*;

/// For each entity type, the name or the default that a quota must have, unless any will do.
type Filter = BTreeMap<EntityType, Option<Option<String>>>;

impl Handler for DescribeClientQuotasRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, INT8, TEXT])), INT8];

    fn handle(self, call: &mut Call) -> Step {
        let filter =
            call.auth().require(Operation::DescribeConfigs, CLUSTER).and_then(|()| filter(&self));
        call.reply_with(call.ctx.view.image.access.quotas.0.len(), move |snapshot| {
            let (code, cause) = error_fields(&filter);
            let entries = filter.ok().map(|filter| {
                let passes = |Entity(parts): &Entity| {
                    let has = |(kind, wanted): (&EntityType, &Option<_>)| {
                        parts
                            .get(kind)
                            .is_some_and(|name| wanted.as_ref().is_none_or(|it| it == name))
                    };
                    filter.iter().all(has) && (!self.strict || parts.len() == filter.len())
                };
                let quotas = snapshot.view.image.access.quotas.0.iter();
                quotas.filter(|(entity, _)| passes(entity)).map(entry).collect()
            });
            let response = DescribeClientQuotasResponse::default().with_error_code(code);
            response.with_error_message(cause).with_entries(entries)
        })
    }
}

fn filter(request: &DescribeClientQuotasRequest) -> Outcome<Filter> {
    let mut filter = Filter::new();
    for component in &request.components {
        let kind = entity_type(&component.entity_type)?;
        let wanted = match (component.match_type, &component._match) {
            (0, Some(text)) => Some(Some(entity_name(kind, text)?)),
            (1, None) => Some(None),
            (2, None) => None,
            _ => return Err(invalid("a filter has a name if it is exact, and otherwise none")),
        };
        if filter.insert(kind, wanted).is_some() {
            return Err(invalid(format!("{} is in the filter twice", kind.name())));
        }
    }
    Ok(filter)
}

fn entry((entity, limits): (&Entity, &BTreeMap<QuotaType, u64>)) -> EntryData {
    let parts = entity.0.iter().map(|(kind, name)| {
        EntityData::default()
            .with_entity_type(kind.name().into())
            .with_entity_name(name.as_deref().map(text))
    });
    let values = limits.iter().map(|(quota, limit)| {
        ValueData::default().with_key(quota.name().into()).with_value(quota.value(*limit))
    });
    EntryData::default().with_entity(parts.collect()).with_values(values.collect())
}
