//! The regular expressions that clients send, to pick topics or transactional ids.

use penstock_core::{ApiError, ErrorCode};
use regex_lite::{Regex, RegexBuilder};

use crate::work::{self, PIECE, Work};

/// The size limit of a compiled regex. A match takes time in proportion to the compiled size.
const MAX_COMPILED_BYTES: usize = 64 << 10;
/// The compiled size that the usual regex stays under.
const SMALL_BYTES: usize = 4 << 10;

/// A regex that must match a whole name.
pub struct Pattern {
    regex: Regex,
    is_small: bool,
    /// Text that every match contains. A search for it is far faster than the regex.
    required: String,
}

/// The longest literal text that every match must contain, as far as the regex's start shows. The
/// scan ends at the first syntax that it does not know.
fn required_text(regex: &str) -> String {
    let (mut runs, mut run) = (Vec::new(), String::new());
    let mut characters = if regex.contains('|') { "" } else { regex }.chars();
    while let Some(character) = characters.next() {
        match (character, (character == '\\').then(|| characters.next()).flatten()) {
            (literal @ ('a'..='z' | 'A'..='Z' | '0'..='9' | '_' | '-'), _)
            | (_, Some(literal @ ('.' | '-'))) => run.push(literal),
            ('.' | '^' | '$', _) | (_, Some('d' | 'w')) => runs.push(std::mem::take(&mut run)),
            (other, _) => {
                // A repetition makes the character before it optional, and unknown syntax may.
                run.pop();
                runs.push(std::mem::take(&mut run));
                if !matches!(other, '*' | '+' | '?') {
                    break;
                }
            }
        }
    }
    runs.into_iter().chain([run]).max_by_key(String::len).unwrap_or_default()
}

impl Pattern {
    pub fn compile(regex: &str) -> Result<Self, ApiError> {
        let build = |pattern: &str, limit| RegexBuilder::new(pattern).size_limit(limit).build();
        let whole = format!("^(?:{regex})$");
        // The regex must compile alone too, since one such as `a)(b` is valid only in the brackets.
        let compiled = build(regex, MAX_COMPILED_BYTES).and_then(|_| {
            let large = |_| Ok((build(&whole, MAX_COMPILED_BYTES)?, false));
            build(&whole, SMALL_BYTES).map(|small| (small, true)).or_else(large)
        });
        let (compiled, is_small) = compiled.map_err(|cause| {
            ErrorCode::InvalidRegularExpression
                .because(format!("the pattern is not a valid regular expression: {cause}"))
        })?;
        Ok(Self { regex: compiled, is_small, required: required_text(regex) })
    }

    pub(crate) fn compile_work(regex: &str) -> Work {
        20 + regex.len() / 4
    }

    /// The extra work of the first match, which allocates the matcher's tables. For a large regex
    /// it is more than a shard does in one piece.
    pub(crate) fn first_match_work(&self) -> Work {
        if self.is_small { 0 } else { PIECE }
    }

    pub fn match_work(&self, name: &str) -> Work {
        let size = if self.is_small { 1 } else { MAX_COMPILED_BYTES / SMALL_BYTES };
        match name.contains(&self.required) {
            true => (1 + name.len() / 4) * size,
            false => work::for_bytes(name.len()),
        }
    }

    pub fn is_match(&self, name: &str) -> bool {
        name.contains(&self.required) && self.regex.is_match(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_required_text_is_found_behind_wildcards() {
        let regexes =
            [r".*\.team-7\..*", r"\w+-logs?", "orders[.]eu", "orders|refunds", "(?i)orders"];
        assert_eq!(regexes.map(required_text), [".team-7.", "-log", "order", "", ""]);
    }

    #[test]
    fn the_required_text_never_changes_what_matches() {
        let syntax =
            r"a b a b - . * + ? | ^ $ \. \- \w \d \b \< \x61 {0} {1,2} ( ) (?i) (?x) [ab] #";
        let (syntax, rng) = (Vec::from_iter(syntax.split(' ')), &mut fastrand::Rng::with_seed(0));
        for _ in 0..20_000 {
            let regex =
                String::from_iter((0..rng.usize(..6)).map(|_| syntax[rng.usize(..syntax.len())]));
            let Ok(pattern) = Pattern::compile(&regex) else { continue };
            for _ in 0..20 {
                let name = String::from_iter(
                    (0..rng.usize(..4)).filter_map(|_| rng.choice(['a', 'b', 'A', '.', '-'])),
                );
                assert_eq!(
                    pattern.is_match(&name),
                    pattern.regex.is_match(&name),
                    "{regex} {name}"
                );
            }
        }
    }
}
