//! Runs the target that `FUZZ_TARGET` names under libFuzzer. `scripts/fuzz` builds and starts it.
#![no_main]

use std::sync::LazyLock;

use penstock_fuzz::Target;

static TARGET: LazyLock<&Target> = LazyLock::new(Target::from_environment);

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |input: &[u8]| (TARGET.run)(input));
