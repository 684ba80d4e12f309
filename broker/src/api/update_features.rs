//! UpdateFeatures: raises the cluster's feature level, or sets `transaction.version`. A request is
//! carried out whole or not at all.

use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use penstock_controller::Request;
use penstock_core::metadata::{FeatureLevel, Image};
use penstock_core::protocol::{LEVEL_FEATURE, TRANSACTION_FEATURE, TRANSACTION_V2};

use super::api_versions::{METADATA_VERSION, SHARE_FEATURE, share_version};
use super::ask_controller;
use crate::api::prelude::*;

const UPGRADE: i8 = 1;
/// The upgrade types that a request may name, from an upgrade to an unsafe downgrade.
const UPGRADE_TYPES: std::ops::RangeInclusive<i8> = UPGRADE..=3;

#[derive(Default)]
struct Wanted {
    level: Option<FeatureLevel>,
    share_version: Option<i16>,
    /// The `transaction.version`, and whether it may be lower than the present one.
    transaction_version: Option<(u8, bool)>,
}

impl Handler for UpdateFeaturesRequest {
    const SHAPE: &'static [Field] = &[INT32, Each(&Struct(&[TEXT, INT16, INT8])), since(1, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
        let Self { feature_updates: updates, validate_only, timeout_ms, .. } = self;
        let wanted = call.auth().require(Operation::Alter, CLUSTER).and_then(|()| read(&updates));
        match wanted.and_then(|wanted| request(wanted, validate_only, &call.ctx.view.image)) {
            Ok(Some(request)) => {
                let respond = move |call: &mut Call, reply: Outcome<_>| {
                    answer(&updates, &reply.map(drop), call)
                };
                ask_controller(request, timeout_ms, respond)
            }
            other => answer(&updates, &other.map(drop), call),
        }
    }
}

fn refuse<T>(why: String) -> Outcome<T> {
    Err(ErrorCode::InvalidUpdateVersion.because(why))
}

fn read(updates: &[FeatureUpdateKey]) -> Outcome<Wanted> {
    let mut wanted = Wanted::default();
    for update in updates {
        let (name, level) = (&*update.feature, update.max_version_level);
        let within = |min: u8, max: u8| match u8::try_from(level) {
            Ok(level) if (min..=max).contains(&level) => Ok(level),
            _ => {
                refuse(format!("{name} cannot be {level}: this node reads levels {min} to {max}."))
            }
        };
        let is_repeated = match name {
            _ if !UPGRADE_TYPES.contains(&update.upgrade_type) => {
                return refuse(format!("{} is not an upgrade type.", update.upgrade_type));
            }
            _ if (name, level) == METADATA_VERSION => false,
            _ if name == METADATA_VERSION.0 => {
                return refuse(format!(
                    "{name} is fixed in Penstock. Its own level is {LEVEL_FEATURE}."
                ));
            }
            LEVEL_FEATURE => {
                let level = within(FeatureLevel::OLDEST.0, FeatureLevel::NEWEST.0)?;
                wanted.level.replace(FeatureLevel(level)).is_some()
            }
            SHARE_FEATURE => wanted.share_version.replace(level).is_some(),
            TRANSACTION_FEATURE => {
                let allows_downgrade = update.allow_downgrade || update.upgrade_type != UPGRADE;
                let version = within(0, TRANSACTION_V2)?;
                wanted.transaction_version.replace((version, allows_downgrade)).is_some()
            }
            _ => return refuse(format!("There is no feature {name:.200}.")),
        };
        if is_repeated {
            let message = format!("The request names {name} more than once.");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
    }
    Ok(wanted)
}

/// The one request to the controller that does what is wanted, or `None` if nothing is to change.
fn request(wanted: Wanted, validate_only: bool, image: &Image) -> Outcome<Option<Request>> {
    let raise = wanted.level.map(|level| Request::RaiseLevel { level, validate_only });
    let level = wanted.level.unwrap_or(image.level);
    if wanted.share_version.is_some_and(|version| version != share_version(level)) {
        return refuse(format!(
            "{SHARE_FEATURE} follows {LEVEL_FEATURE}: it is 0 at level 1, and 1 from level 2 on."
        ));
    }
    let Some((version, allows_downgrade)) = wanted.transaction_version else { return Ok(raise) };
    if level == image.level && image.serves_transactions_v2() {
        Ok(Some(Request::SetTransactionVersion { version, allows_downgrade, validate_only }))
    } else if level < image.level
        || version == (Image { level, ..image.clone() }).transaction_version()
    {
        Ok(raise)
    } else {
        refuse(format!(
            "{TRANSACTION_FEATURE} is 0 at feature level 1, and becomes {TRANSACTION_V2} when \
             {LEVEL_FEATURE} is raised. It can be changed after that."
        ))
    }
}

fn answer(updates: &[FeatureUpdateKey], outcome: &Outcome, call: &Call) -> Step {
    let (code, cause) = error_fields(outcome);
    // Version 2 has no result for each feature, and a refusal speaks for them all.
    let listed = updates.iter().filter(|_| outcome.is_ok() && call.header.version < 2);
    let results = listed.map(|update| {
        let result = UpdatableFeatureResult::default().with_feature(update.feature.clone());
        result.with_error_message(None)
    });
    let response = UpdateFeaturesResponse::default().with_error_code(code);
    call.reply(&response.with_error_message(cause).with_results(results.collect()))
}
