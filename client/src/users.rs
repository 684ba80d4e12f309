//! Users' SCRAM credentials. A password is salted here, and never sent.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
};
use penstock_core::access::Scram;
use penstock_security::sasl::scram;

use crate::{Client, Result, check, sole_result, text};

/// One user's SCRAM mechanisms, each with its iteration count.
pub type Credentials = BTreeMap<Scram, u32>;

fn read(response: &DescribeUserScramCredentialsResponse) -> Result<BTreeMap<String, Credentials>> {
    check(response.error_code, response.error_message.as_ref(), "cannot list the users")?;
    let mut users = BTreeMap::new();
    let unknown = ResponseError::ResourceNotFound.code();
    for user in response.results.iter().filter(|user| user.error_code != unknown) {
        check(user.error_code, user.error_message.as_ref(), format_args!("user {}", &*user.user))?;
        let infos = user.credential_infos.iter();
        let credentials = infos
            .filter_map(|it| Some((Scram::from_code(it.mechanism)?, it.iterations.max(0) as u32)));
        users.insert(user.user.to_string(), credentials.collect());
    }
    Ok(users)
}

impl Client {
    pub fn users(&mut self) -> Result<BTreeMap<String, Credentials>> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        self.retry(|client| read(&client.call_any(&request)?))
    }

    /// Sets a password for these mechanisms, and creates the user if needed. The user's other
    /// mechanisms are unchanged.
    pub fn set_password(&mut self, user: &str, password: &str, new: &Credentials) -> Result<()> {
        for (&mechanism, &iterations) in new {
            let salt = scram::random_text().into_bytes();
            let salted = scram::salted_password(mechanism, password.as_bytes(), &salt, iterations);
            let upsertion = ScramCredentialUpsertion::default()
                .with_name(text(user))
                .with_mechanism(mechanism as i8)
                .with_iterations(iterations.cast_signed())
                .with_salt(salt.into())
                .with_salted_password(salted.into());
            let request = AlterUserScramCredentialsRequest::default();
            let subject = format!("cannot set the {} password of {user}", mechanism.name());
            self.alter_credential(&request.with_upsertions(vec![upsertion]), &subject)?;
        }
        self.await_user(user, |seen| new.iter().all(|(key, count)| seen.get(key) == Some(count)));
        Ok(())
    }

    pub fn delete_credentials(&mut self, user: &str, mechanisms: &[Scram]) -> Result<()> {
        for &mechanism in mechanisms {
            let deletion = ScramCredentialDeletion::default()
                .with_name(text(user))
                .with_mechanism(mechanism as i8);
            let request = AlterUserScramCredentialsRequest::default();
            let subject = format!("cannot delete the {} credential of {user}", mechanism.name());
            self.alter_credential(&request.with_deletions(vec![deletion]), &subject)?;
        }
        self.await_user(user, |seen| mechanisms.iter().all(|key| !seen.contains_key(key)));
        Ok(())
    }

    /// Changes one credential. Kafka accepts only one change for a user in each request.
    fn alter_credential(
        &mut self,
        request: &AlterUserScramCredentialsRequest,
        subject: &str,
    ) -> Result<()> {
        self.retry_change(Some(ResponseError::ResourceNotFound), |client| {
            let result = sole_result(client.call_any(request)?.results, "the user")?;
            check(result.error_code, result.error_message.as_ref(), subject)
        })
    }

    fn await_user(&mut self, user: &str, test: impl Fn(&Credentials) -> bool) {
        let named = vec![UserName::default().with_name(text(user))];
        let request = DescribeUserScramCredentialsRequest::default().with_users(Some(named));
        self.await_propagation(|client, broker| {
            Ok(test(&read(&client.call(broker, &request)?)?.remove(user).unwrap_or_default()))
        });
    }
}
