//! AlterClientQuotas. A quota that Penstock would not enforce is refused.

use std::collections::BTreeSet;
use std::net::IpAddr;

use kafka_protocol::messages::alter_client_quotas_request::{self as request, OpData};
use kafka_protocol::messages::alter_client_quotas_response::{EntityData, EntryData};
use penstock_core::access::{Change, Entity, EntityType, QuotaType};

use super::{alter, invalid};
use crate::api::prelude::*;

impl Handler for AlterClientQuotasRequest {
    const SHAPE: &'static [Field] = &[
        Each(&Struct(&[Each(&Struct(&[TEXT, TEXT])), Each(&Struct(&[TEXT, INT64, INT8]))])),
        INT8,
    ];

    fn handle(self, call: &mut Call) -> Step {
        let permitted = call.auth().require(Operation::AlterConfigs, CLUSTER);
        let asked = self.entries.iter().map(|entry| {
            let changes = permitted.clone().and_then(|()| changes(entry))?;
            Ok(if self.validate_only { Vec::new() } else { changes })
        });
        let echo = |part: &request::EntityData| {
            EntityData::default()
                .with_entity_type(text(&part.entity_type))
                .with_entity_name(part.entity_name.as_deref().map(text))
        };
        let entities: Vec<Vec<_>> =
            self.entries.iter().map(|it| it.entity.iter().map(echo).collect()).collect();
        alter(asked.collect(), call, |call, outcomes| {
            let entries = entities.into_iter().zip(outcomes.iter().map(error_fields)).map(
                |(entity, (code, cause))| {
                    EntryData::default()
                        .with_entity(entity)
                        .with_error_code(code)
                        .with_error_message(cause)
                },
            );
            call.reply(&AlterClientQuotasResponse::default().with_entries(entries.collect()))
        })
    }
}

pub(super) fn entity_type(name: &str) -> Outcome<EntityType> {
    let found = EntityType::ALL.into_iter().find(|kind| kind.name() == name);
    found.ok_or_else(|| {
        invalid(format!("a quota is for a user, a client-id or an ip, not {name:.100}"))
    })
}

/// An IP address is stored in its canonical spelling.
pub(super) fn entity_name(kind: EntityType, name: &str) -> Outcome<String> {
    match kind {
        EntityType::Address => {
            (name.parse().map(|address: IpAddr| address.to_canonical().to_string()))
                .map_err(|_| invalid(format!("{name:.100} is not an IP address")))
        }
        _ if name.len() > 1024 => Err(invalid("a name may have at most 1024 bytes")),
        _ => Ok(name.into()),
    }
}

fn changes(entry: &request::EntryData) -> Outcome<Vec<Change>> {
    let part = |part: &request::EntityData| {
        let kind = entity_type(&part.entity_type)?;
        Ok((kind, part.entity_name.as_deref().map(|text| entity_name(kind, text)).transpose()?))
    };
    let entity = Entity(entry.entity.iter().map(part).collect::<Outcome<_>>()?);
    let is_address = entity.0.contains_key(&EntityType::Address);
    if entity.0.is_empty()
        || entity.0.len() < entry.entity.len()
        || (is_address && entity.0.len() > 1)
    {
        return Err(invalid("a quota is for a user, a client-id, one of each, or an ip"));
    }
    let mut seen = BTreeSet::new();
    let change = |op: &OpData| {
        let fits = |quota: &QuotaType| (*quota == QuotaType::Connections) == is_address;
        let Some(quota) =
            QuotaType::ALL.into_iter().filter(fits).find(|quota| *op.key == *quota.name())
        else {
            let known: Vec<_> =
                QuotaType::ALL.into_iter().filter(fits).map(QuotaType::name).collect();
            let (key, known) = (&*op.key, known.join(", "));
            return Err(invalid(format!(
                "Penstock has no quota {key:.100} for this; it has {known}"
            )));
        };
        if !seen.insert(quota) {
            return Err(invalid(format!("{} is changed twice", quota.name())));
        }
        let is_whole = op.value.fract() == 0.0;
        let is_sound =
            op.value > 0.0 && op.value <= i64::MAX as f64 && (is_whole || quota.is_fractional());
        if !op.remove && !is_sound {
            let number = if quota.is_fractional() { "number" } else { "whole number" };
            return Err(invalid(format!("{} must be a {number} above 0", quota.name())));
        }
        Ok(Change::Quota(entity.clone(), quota, (!op.remove).then(|| quota.stored(op.value))))
    };
    entry.ops.iter().map(change).collect()
}
