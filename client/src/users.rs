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
use penstock_core::access::{Credential, Scram};
use penstock_core::protocol::SCRAM_KEYS_TAG;
use penstock_security::sasl::scram;

use crate::{Client, Error, Result, check, sole_result, text};

/// One user's SCRAM mechanisms, each with its iteration count.
pub type Credentials = BTreeMap<Scram, u32>;

/// Every user's credentials, with their salts and keys.
pub type ExportedCredentials = BTreeMap<String, BTreeMap<Scram, Credential>>;

fn keys_request() -> DescribeUserScramCredentialsRequest {
    let request = DescribeUserScramCredentialsRequest::default().with_users(None);
    request.with_unknown_tagged_field(SCRAM_KEYS_TAG, Default::default())
}

fn read_keys(response: &DescribeUserScramCredentialsResponse) -> Result<ExportedCredentials> {
    check(response.error_code, response.error_message.as_ref(), "cannot read the credentials")?;
    if !response.unknown_tagged_fields.contains_key(&SCRAM_KEYS_TAG) {
        let cause = "the broker is Kafka or an older Penstock, whose API neither gives nor takes \
                     the keys of a credential. Set passwords with `penstock user set`";
        return Err(Error::Invalid(cause.into()));
    }
    let users = response.results.iter().map(|user| {
        let credentials = user.credential_infos.iter().map(|info| {
            let mechanism = Scram::from_code(info.mechanism)?;
            let keys = info.unknown_tagged_fields.get(&SCRAM_KEYS_TAG)?;
            Some((
                mechanism,
                scram::decode_keys(mechanism, info.iterations.try_into().ok()?, keys)?,
            ))
        });
        Some((user.user.to_string(), credentials.collect::<Option<_>>()?))
    });
    let unknown =
        || Error::Invalid("the cluster has a kind of credential that this client lacks".into());
    users.collect::<Option<_>>().ok_or_else(unknown)
}

fn upsertion(
    user: &str,
    mechanism: Scram,
    iterations: u32,
    salt: &[u8],
) -> ScramCredentialUpsertion {
    ScramCredentialUpsertion::default()
        .with_name(text(user))
        .with_mechanism(mechanism as i8)
        .with_iterations(iterations.cast_signed())
        .with_salt(salt.to_vec().into())
}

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

    /// Reads every credential's salt and keys, which only Penstock gives, and only to a super user.
    pub fn export_credentials(&mut self) -> Result<ExportedCredentials> {
        self.retry(|client| read_keys(&client.call_any(&keys_request())?))
    }

    /// Stores an exported credential. Call this only on a cluster on which
    /// [`export_credentials`](Self::export_credentials) has worked, since Kafka would ignore the keys.
    pub fn import_credential(
        &mut self,
        user: &str,
        mechanism: Scram,
        new: &Credential,
    ) -> Result<()> {
        let upsertion = upsertion(user, mechanism, new.iterations, &new.salt)
            .with_unknown_tagged_field(SCRAM_KEYS_TAG, scram::encode_keys(new).into());
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]);
        let subject = format!("cannot set the {} credential of {user}", mechanism.name());
        self.alter_credential(&request, &subject)
    }

    /// Waits briefly until every broker's credentials pass `test`.
    pub fn await_credentials(&mut self, test: impl Fn(&ExportedCredentials) -> bool) {
        self.await_propagation(|client, broker| {
            Ok(test(&read_keys(&client.call(broker, &keys_request())?)?))
        });
    }

    /// Sets a password for these mechanisms, and creates the user if needed. The user's other
    /// mechanisms are unchanged.
    pub fn set_password(&mut self, user: &str, password: &str, new: &Credentials) -> Result<()> {
        for (&mechanism, &iterations) in new {
            let salt = scram::random_text().into_bytes();
            let salted = scram::salted_password(mechanism, password.as_bytes(), &salt, iterations);
            let upsertion =
                upsertion(user, mechanism, iterations, &salt).with_salted_password(salted.into());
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
