//! Changes to credentials, ACLs and quotas. Brokers have checked each one's form.

use penstock_core::ErrorCode;
use penstock_core::access::{Acl, AclFilter, Change};
use penstock_core::metadata::Record;

use super::draft::Draft;
use crate::Outcome;

/// All of the changes are made, or none.
pub(super) fn alter(draft: &mut Draft, changes: Vec<Change>) -> Outcome {
    for change in &changes {
        if let Change::Credential(user, scram, None) = change
            && draft.image().access.credential(user, *scram).is_none()
        {
            let cause = format!("User {user:.200} has no {} credential.", scram.name());
            return Err(ErrorCode::ResourceNotFound.because(cause));
        }
    }
    if changes.iter().any(adds) {
        draft.check_room()?;
    }
    changes.into_iter().for_each(|change| push(draft, change));
    Ok(())
}

fn adds(change: &Change) -> bool {
    use Change::*;
    matches!(change, Credential(.., Some(_)) | AddAcl(_) | Quota(.., Some(_)))
}

/// Gives what each filter matched. One that an earlier filter removed is not listed again.
pub(super) fn delete_acls(draft: &mut Draft, filters: &[AclFilter]) -> Vec<Vec<Acl>> {
    let delete = |filter| {
        let found = draft.image().access.acls.matching(filter);
        found.iter().for_each(|acl| push(draft, Change::RemoveAcl(acl.clone())));
        found
    };
    filters.iter().map(delete).collect()
}

pub(super) fn push(draft: &mut Draft, change: Change) {
    tracing::info!("{change:.2000}", change = change.to_string());
    draft.push(Record::Access(change));
}
