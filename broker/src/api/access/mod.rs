//! The APIs of SASL, credentials, ACLs and quotas.

mod acl_fields;
mod alter_client_quotas;
mod alter_user_scram_credentials;
mod create_acls;
mod delete_acls;
mod describe_acls;
mod describe_client_quotas;
mod describe_user_scram_credentials;
mod sasl;

use penstock_controller::{Outcome, Request};
use penstock_core::ErrorCode;
use penstock_core::access::Change;

use super::{Call, Step, ask_controller, each_outcome};

/// The limit on changes in one request, so that no request keeps the controller busy for long.
const MAX_CHANGES: usize = 10_000;

fn invalid(cause: impl Into<String>) -> penstock_core::ApiError {
    ErrorCode::InvalidRequest.because(cause)
}

fn check_count(count: usize, limit: usize) -> Outcome {
    let cause = || {
        ErrorCode::PolicyViolation.because(format!("a request may have at most {limit} of these"))
    };
    if count <= limit { Ok(()) } else { Err(cause()) }
}

/// Has the controller make each set of changes, whole or not at all. A set that is an error is not
/// sent, and that error is its result.
fn alter(
    asked: Vec<Outcome<Vec<Change>>>,
    call: &mut Call,
    then: impl FnOnce(&mut Call, Vec<Outcome>) -> Step + 'static,
) -> Step {
    let fits = check_count(asked.iter().flatten().map(Vec::len).sum(), MAX_CHANGES);
    let mut sets = Vec::new();
    let keep = |one: Outcome<_>| one.and_then(|set| fits.clone().map(|()| sets.push(set)));
    let checks: Vec<_> = asked.into_iter().map(keep).collect();
    if sets.iter().all(Vec::is_empty) {
        return then(call, checks);
    }
    ask_controller(Request::AlterAccess(sets), 0, |call, reply| {
        let mut next = each_outcome(reply);
        then(call, checks.into_iter().map(|check| check.and_then(|()| next())).collect())
    })
}
