//! AlterUserScramCredentials. The client has salted the password, and only keys derived from that go
//! on to the controller. One user's changes are made together or not at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use penstock_core::access::{Change, Credential, Scram};
use penstock_core::protocol::SCRAM_KEYS_TAG;
use penstock_security::sasl::scram;

use super::{MAX_CHANGES, alter, check_count};
use crate::api::prelude::*;

const MAX_BYTES: usize = Scram::MAX_TEXT_BYTES;

/// A mechanism, and its new credential if it is not to be removed.
type Edit<'a> = (i8, Option<&'a ScramCredentialUpsertion>);

impl Handler for AlterUserScramCredentialsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT, INT8])), Each(&Struct(&[TEXT, INT8, INT32, Blob, Blob]))];

    fn handle(self, call: &mut Call) -> Step {
        let count = check_count(self.upsertions.len(), MAX_CHANGES);
        let permitted = call.auth().require(Operation::Alter, CLUSTER).and(count);
        let mut users = BTreeMap::<&str, Vec<Edit>>::new();
        self.deletions
            .iter()
            .for_each(|one| users.entry(&one.name).or_default().push((one.mechanism, None)));
        self.upsertions
            .iter()
            .for_each(|one| users.entry(&one.name).or_default().push((one.mechanism, Some(one))));
        let names: Vec<_> = users.keys().map(|name| text(name)).collect();
        let asked =
            users.iter().map(|(user, edits)| permitted.clone().and_then(|()| changes(user, edits)));
        alter(asked.collect(), call, |call, outcomes| {
            let results = names.into_iter().zip(outcomes.iter().map(error_fields)).map(
                |(name, (code, cause))| {
                    AlterUserScramCredentialsResult::default()
                        .with_user(name)
                        .with_error_code(code)
                        .with_error_message(cause)
                },
            );
            call.reply(
                &AlterUserScramCredentialsResponse::default().with_results(results.collect()),
            )
        })
    }
}

fn unacceptable<T>(cause: impl Into<String>) -> Outcome<T> {
    Err(ErrorCode::UnacceptableCredential.because(cause))
}

fn changes(user: &str, edits: &[Edit]) -> Outcome<Vec<Change>> {
    if !(1..=MAX_BYTES).contains(&user.len()) {
        return unacceptable(format!("a user's name must have from 1 to {MAX_BYTES} bytes"));
    }
    let mut seen = Vec::new();
    let change = |&(code, new): &Edit| {
        let unknown = || {
            ErrorCode::UnsupportedSaslMechanism
                .because(format!("there is no SCRAM mechanism {code}"))
        };
        let scram = Scram::from_code(code).ok_or_else(unknown)?;
        if seen.contains(&scram) {
            return Err(ErrorCode::DuplicateResource
                .because("a credential is changed twice in one request"));
        }
        seen.push(scram);
        let new = new.map(|new| credential(scram, new)).transpose()?;
        Ok(Change::Credential(user.into(), scram, new))
    };
    edits.iter().map(change).collect()
}

fn credential(scram: Scram, new: &ScramCredentialUpsertion) -> Outcome<Arc<Credential>> {
    let (iterations, allowed) = (new.iterations.max(0) as u32, Scram::ITERATIONS);
    if !allowed.contains(&iterations) {
        unacceptable(format!("iterations must be from {} to {}", allowed.start(), allowed.end()))
    } else if !(1..=MAX_BYTES).contains(&new.salt.len()) {
        unacceptable(format!("a salt must have from 1 to {MAX_BYTES} bytes"))
    } else if let Some(keys) = new.unknown_tagged_fields.get(&SCRAM_KEYS_TAG) {
        match scram::decode_keys(scram, iterations, keys).filter(|it| it.salt == new.salt) {
            Some(exported) => Ok(Arc::new(exported)),
            None => unacceptable(format!("the keys are not those of {}", scram.name())),
        }
    } else if new.salted_password.len() != scram::key_bytes(scram) {
        let (name, bytes) = (scram.name(), scram::key_bytes(scram));
        unacceptable(format!("a salted password of {name} has {bytes} bytes"))
    } else {
        Ok(Arc::new(scram::credential(scram, &new.salted_password, &new.salt, iterations)))
    }
}
