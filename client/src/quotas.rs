//! Reads and changes quotas by their type.

use std::collections::BTreeMap;

use penstock_core::access::{Entity, QuotaType};

use crate::{Client, QuotaValues, Result};

/// The quotas of one entity, as [`QuotaType::stored`] gives them.
pub type Limits = BTreeMap<QuotaType, u64>;

fn limits(values: &QuotaValues) -> Limits {
    let limit = |rate: QuotaType| Some((rate, rate.stored(*values.get(rate.name())?)));
    QuotaType::ALL.into_iter().filter_map(limit).collect()
}

impl Client {
    pub fn quotas(&mut self) -> Result<BTreeMap<Entity, Limits>> {
        let all = self.quota_values()?.into_iter().map(|(entity, it)| (entity, limits(&it)));
        Ok(all.filter(|(_, limits)| !limits.is_empty()).collect())
    }

    /// Sets each quota, or removes it if it has no value.
    pub fn alter_quota(
        &mut self,
        entity: &Entity,
        changes: &[(QuotaType, Option<u64>)],
    ) -> Result<()> {
        let named =
            changes.iter().map(|(rate, it)| (rate.name().into(), it.map(|it| rate.value(it))));
        self.alter_quota_values(entity, &Vec::from_iter(named), false)?;
        self.await_quotas(|all| {
            let seen = all.get(entity).map(limits).unwrap_or_default();
            changes.iter().all(|(rate, limit)| seen.get(rate) == limit.as_ref())
        });
        Ok(())
    }
}
