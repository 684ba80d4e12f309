//! DescribeUserScramCredentials: each user's mechanisms and iterations. Only a super user who
//! asks for them gets the salts and keys too.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use penstock_core::access::{Access, Scram};
use penstock_core::protocol::SCRAM_KEYS_TAG;
use penstock_security::sasl::scram::encode_keys;

use crate::api::audit;
use crate::api::prelude::*;

impl Handler for DescribeUserScramCredentialsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT]))];

    fn handle(self, call: &mut Call) -> Step {
        let wants_keys = self.unknown_tagged_fields.contains_key(&SCRAM_KEYS_TAG);
        let permitted = match wants_keys {
            true => call.auth().require_super_user("export credentials"),
            false => call.auth().require(Operation::Describe, CLUSTER),
        };
        if wants_keys && permitted.is_ok() {
            audit::record_export(call);
        }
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
                    let outcome = permitted
                        .clone()
                        .and_then(|()| describe(user, mentions, wants_keys, access));
                    let (code, cause) = error_fields(&outcome);
                    DescribeUserScramCredentialsResult::default()
                        .with_user(text(user))
                        .with_error_code(code)
                        .with_error_message(cause)
                        .with_credential_infos(outcome.unwrap_or_default())
                });
                let (code, cause) = error_fields(&permitted);
                let mut response =
                    DescribeUserScramCredentialsResponse::default().with_error_code(code);
                response
                    .unknown_tagged_fields
                    .extend(wants_keys.then(|| (SCRAM_KEYS_TAG, Default::default())));
                response.with_error_message(cause).with_results(results.collect())
            },
        )
    }
}

fn describe(
    user: &str,
    mentions: usize,
    wants_keys: bool,
    access: &Access,
) -> Outcome<Vec<CredentialInfo>> {
    let found = Vec::from_iter(Scram::ALL.into_iter().filter_map(|scram| {
        let credential = access.credential(user, scram)?;
        let mut info = CredentialInfo::default().with_mechanism(scram as i8);
        let keys = wants_keys.then(|| (SCRAM_KEYS_TAG, encode_keys(credential).into()));
        info.unknown_tagged_fields.extend(keys);
        Some(info.with_iterations(credential.iterations as i32))
    }));
    match found[..] {
        _ if mentions > 1 => Err(ErrorCode::DuplicateResource.because("the user is named twice")),
        [] => Err(ErrorCode::ResourceNotFound.because("the user has no credential")),
        _ => Ok(found),
    }
}
