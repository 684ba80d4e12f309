//! The regular expressions that clients send, to pick topics or transactional ids.

use penstock_core::{ApiError, ErrorCode};
use regex_lite::{Regex, RegexBuilder};

/// The size limit of a compiled regex. Matching runs on a shard, in time proportional to this size.
const MAX_COMPILED_BYTES: usize = 64 << 10;

/// Compiles a regex that must match a whole name.
pub(crate) fn compile(regex: &str) -> Result<Regex, ApiError> {
    let build = |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    build(regex).and_then(|_| build(&format!("^(?:{regex})$"))).map_err(|cause| {
        ErrorCode::InvalidRegularExpression
            .because(format!("the pattern is not a valid regular expression: {cause}"))
    })
}
