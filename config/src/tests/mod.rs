mod loading;
mod resolving;
mod security;

use super::*;

fn overrides(pairs: &[(&str, &str)]) -> Overrides {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

#[track_caller]
fn assert_says(message: &str, words: &str) {
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn every_setting_is_declared_once_with_a_default_that_it_allows() {
    let derived: usize = topic_table::SETTINGS.iter().map(|topic| topic.synonyms.len()).sum();
    let declared = broker_table::TABLES.concat().len();
    assert_eq!(broker_table::ALL.len(), derived + declared);
    for setting in broker_table::ALL.values().chain(topic_table::SETTINGS) {
        assert_eq!(setting.default.map_or(Ok(()), |default| setting.check(default)), Ok(()));
        assert!(!ignored_table::JVM_ONLY.contains(&setting.name));
    }
}
