//! Why a request failed, and whether a retry may help.

use std::fmt::Display;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use penstock_core::Endpoint;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The connection failed. The request may or may not have taken effect.
    #[error("no response from {address}: {cause}")]
    Network { address: Endpoint, cause: String },
    /// Why each of several addresses failed.
    #[error("{}", .0.iter().map(Error::to_string).collect::<Vec<_>>().join("; "))]
    Several(Vec<Error>),
    /// The TLS handshake or SASL authentication failed.
    #[error("no secure connection to {address}: {cause}")]
    Denied { address: Endpoint, cause: String },
    #[error("{address} does not respond as a Kafka broker does: {cause}")]
    NotKafka { address: Endpoint, cause: String },
    #[error("the broker at {address} has no version of {api} that this client supports")]
    Unsupported { address: Endpoint, api: String },
    /// A broker returned an error code.
    #[error("{message}")]
    Refused { code: ResponseError, message: String },
    /// Something is missing that the cluster may yet restore, such as a leader.
    #[error("{0}")]
    Unavailable(String),
    #[error("topic {0} does not exist")]
    NoSuchTopic(String),
    #[error("topic {0} already exists")]
    TopicExists(String),
    #[error("group {0} does not exist")]
    NoSuchGroup(String),
    #[error("group {0} has members. Stop its consumers first")]
    GroupIsLive(String),
    #[error("transactional id {} does not exist", .0.escape_debug())]
    NoSuchTransaction(String),
    /// The operation is not possible.
    #[error("{0}")]
    Invalid(String),
    #[error("gave up after {after:?}: {last}")]
    TimedOut { after: Duration, last: Box<Error> },
}

impl Error {
    pub fn code(&self) -> Option<ResponseError> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }

    pub fn is_acl_refusal(&self) -> bool {
        self.code().is_some_and(is_acl_refusal)
    }

    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Network { .. } | Self::Unavailable(_) => true,
            Self::Refused { code, .. } => code.is_retriable(),
            Self::Several(all) => all.iter().any(Self::is_retriable),
            _ => false,
        }
    }

    /// Whether the request may have taken effect despite the error.
    pub(crate) fn may_have_applied(&self) -> bool {
        matches!(self, Self::Network { .. } | Self::Several(_))
            || self.code() == Some(ResponseError::RequestTimedOut)
    }

    /// Combines the failures at several addresses. An explicit error is preferred to a network
    /// failure.
    pub(crate) fn of_all(mut all: Vec<Self>) -> Self {
        let is_silence = |it: &Self| matches!(it, Self::Network { .. } | Self::NotKafka { .. });
        let denied = all.iter().position(|it| matches!(it, Self::Denied { .. }));
        let last = all.len().checked_sub(1).filter(|at| *at == 0 || !is_silence(&all[*at]));
        match denied.or(last) {
            Some(at) => all.swap_remove(at),
            None if all.is_empty() => Self::Invalid("no bootstrap server was given".into()),
            None => Self::Several(all),
        }
    }

    pub(crate) fn omitted(subject: impl Display) -> Self {
        Self::Unavailable(format!("the broker's response leaves out {subject}"))
    }
}

fn is_acl_refusal(code: ResponseError) -> bool {
    use ResponseError::*;
    matches!(
        code,
        TopicAuthorizationFailed
            | GroupAuthorizationFailed
            | ClusterAuthorizationFailed
            | TransactionalIdAuthorizationFailed
    )
}

/// Turns a response's error code and error message into a result.
pub(crate) fn check(code: i16, text: Option<&StrBytes>, subject: impl Display) -> Result<()> {
    let Some(code) = ResponseError::try_from_code(code) else { return Ok(()) };
    let message = match text.filter(|text| !text.is_empty()) {
        Some(text) => format!("{subject}: {text} ({code})"),
        None if is_acl_refusal(code) => {
            format!("{subject}: the ACLs do not allow that for this user ({code})")
        }
        None => format!("{subject}: the broker returned {code}"),
    };
    Err(Error::Refused { code, message })
}

/// Takes the result from the response to a request about one `subject`.
pub(crate) fn sole_result<T>(mut results: Vec<T>, subject: impl Display) -> Result<T> {
    results.pop().ok_or_else(|| Error::omitted(subject))
}

/// Treats one error code as success.
pub(crate) fn ignore_code(outcome: Result<()>, code: ResponseError) -> Result<()> {
    outcome.or_else(|error| if error.code() == Some(code) { Ok(()) } else { Err(error) })
}
