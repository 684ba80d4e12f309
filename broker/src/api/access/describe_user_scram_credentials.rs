//! DescribeUserScramCredentials: each user's mechanisms and iterations, and nothing secret.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use penstock_core::access::{Access, Scram};

use crate::api::prelude::*;

impl Handler for DescribeUserScramCredentialsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT]))];

    fn handle(self, call: &mut Call) -> Step {
        let permitted = call.auth().require(Operation::Describe, CLUSTER);
        let named = self.users.as_ref().map(Vec::len).filter(|count| *count > 0);
        call.reply_with(
            named.unwrap_or(call.ctx.view.image.access.credentials.len()),
            move |snapshot| {
                let access = &snapshot.view.image.access;
                let mut mentions = BTreeMap::<&str, usize>::new();
                self.users
                    .iter()
                    .flatten()
                    .for_each(|user| *mentions.entry(&user.name).or_default() += 1);
                if mentions.is_empty() && permitted.is_ok() {
                    mentions.extend(access.credentials.keys().map(|(user, _)| (&**user, 1)));
                }
                let results = mentions.into_iter().map(|(user, mentions)| {
                    let outcome = permitted.clone().and_then(|()| describe(user, mentions, access));
                    let (code, cause) = error_fields(&outcome);
                    DescribeUserScramCredentialsResult::default()
                        .with_user(text(user))
                        .with_error_code(code)
                        .with_error_message(cause)
                        .with_credential_infos(outcome.unwrap_or_default())
                });
                let (code, cause) = error_fields(&permitted);
                let response =
                    DescribeUserScramCredentialsResponse::default().with_error_code(code);
                response.with_error_message(cause).with_results(results.collect())
            },
        )
    }
}

fn describe(user: &str, mentions: usize, access: &Access) -> Outcome<Vec<CredentialInfo>> {
    let found = Vec::from_iter(Scram::ALL.into_iter().filter_map(|scram| {
        let iterations = access.credential(user, scram)?.iterations as i32;
        Some(CredentialInfo::default().with_mechanism(scram as i8).with_iterations(iterations))
    }));
    match found[..] {
        _ if mentions > 1 => Err(ErrorCode::DuplicateResource.because("the user is named twice")),
        [] => Err(ErrorCode::ResourceNotFound.because("the user has no credential")),
        _ => Ok(found),
    }
}
