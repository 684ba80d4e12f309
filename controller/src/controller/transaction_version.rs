//! Changes of `transaction.version`, the one feature that may be lowered.

use penstock_core::ErrorCode;
use penstock_core::metadata::Record;
use penstock_core::protocol::TRANSACTION_FEATURE;

use super::delta::MetadataDelta;
use crate::Outcome;

pub(super) fn set(
    delta: &mut MetadataDelta,
    version: u8,
    allows_downgrade: bool,
    validate_only: bool,
) -> Outcome {
    let present = delta.image().transaction_version();
    if version < present && !allows_downgrade {
        return Err(ErrorCode::InvalidUpdateVersion.because(format!(
            "{TRANSACTION_FEATURE} is {present}, so {version} needs the upgrade type of a downgrade."
        )));
    }
    if version != present && !validate_only {
        tracing::info!("{TRANSACTION_FEATURE} is now {version}");
        delta.push(Record::TransactionVersion(version));
    }
    Ok(())
}
