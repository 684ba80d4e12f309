//! UpdateFeatures: raises the cluster's feature level. A request is carried out whole or not at all.

use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use penstock_controller::Request;
use penstock_core::metadata::FeatureLevel;
use penstock_core::protocol::LEVEL_FEATURE;

use super::api_versions::METADATA_VERSION;
use super::ask_controller;
use crate::api::prelude::*;

/// The upgrade types that a request may name, from an upgrade to an unsafe downgrade.
const UPGRADE_TYPES: std::ops::RangeInclusive<i8> = 1..=3;

impl Handler for UpdateFeaturesRequest {
    const SHAPE: &'static [Field] = &[INT32, Each(&Struct(&[TEXT, INT16, INT8])), since(1, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
        let Self { feature_updates: updates, validate_only, timeout_ms, .. } = self;
        let permitted = call.auth().require(Operation::Alter, CLUSTER);
        match permitted.and_then(|()| wanted_level(&updates)) {
            Ok(Some(level)) => {
                let respond = move |call: &mut Call, reply: Outcome<_>| {
                    answer(&updates, &reply.map(drop), call)
                };
                ask_controller(Request::RaiseLevel { level, validate_only }, timeout_ms, respond)
            }
            other => answer(&updates, &other.map(drop), call),
        }
    }
}

/// Returns `None` if the updates change nothing.
fn wanted_level(updates: &[FeatureUpdateKey]) -> Outcome<Option<FeatureLevel>> {
    let refuse = |why: String| Err(ErrorCode::InvalidUpdateVersion.because(why));
    let (oldest, newest) = (FeatureLevel::OLDEST, FeatureLevel::NEWEST);
    let mut wanted = None;
    for update in updates {
        let (name, level) = (&*update.feature, update.max_version_level);
        if !UPGRADE_TYPES.contains(&update.upgrade_type) {
            return refuse(format!("{} is not an upgrade type.", update.upgrade_type));
        } else if name == METADATA_VERSION.0 && level != METADATA_VERSION.1 {
            return refuse(format!(
                "{name} is fixed in Penstock. Its own level is {LEVEL_FEATURE}."
            ));
        } else if name == METADATA_VERSION.0 {
            continue;
        } else if name != LEVEL_FEATURE {
            return refuse(format!("There is no feature {name:.200}."));
        } else if !(oldest.0.into()..=newest.0.into()).contains(&level) {
            return refuse(format!(
                "{name} cannot be {level}: this node reads levels {oldest} to {newest}."
            ));
        } else if wanted.replace(FeatureLevel(level as u8)).is_some() {
            let message = format!("The request names {name} more than once.");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
    }
    Ok(wanted)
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
