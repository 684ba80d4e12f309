//! Changes to credentials, ACLs and quotas, each of which a broker has already validated.

use penstock_core::ErrorCode;
use penstock_core::access::{Acl, AclFilter, Change};
use penstock_core::metadata::Record;

use super::delta::MetadataDelta;
use crate::Outcome;

/// Applies all of the changes, or none.
pub(super) fn alter(delta: &mut MetadataDelta, changes: Vec<Change>) -> Outcome {
    for change in &changes {
        if let Change::Credential(user, scram, None) = change
            && delta.image().access.credential(user, *scram).is_none()
        {
            let cause = format!("User {user:.200} has no {} credential.", scram.name());
            return Err(ErrorCode::ResourceNotFound.because(cause));
        }
    }
    if changes.iter().any(adds) {
        delta.check_room()?;
    }
    changes.into_iter().for_each(|change| push(delta, change));
    Ok(())
}

fn adds(change: &Change) -> bool {
    use Change::*;
    matches!(change, Credential(.., Some(_)) | AddAcl(_) | Quota(.., Some(_)))
}

/// Deletes and returns the ACLs that each filter matches. An ACL is listed under its first filter.
pub(super) fn delete_acls(delta: &mut MetadataDelta, filters: &[AclFilter]) -> Vec<Vec<Acl>> {
    let delete = |filter| {
        let found = delta.image().access.acls.matching(filter);
        found.iter().for_each(|acl| push(delta, Change::RemoveAcl(acl.clone())));
        found
    };
    filters.iter().map(delete).collect()
}

pub(super) fn push(delta: &mut MetadataDelta, change: Change) {
    tracing::info!("{change:.2000}", change = change.to_string());
    delta.push(Record::Access(change));
}
