//! Formats lists for sentences, and quotes words for the shell.

use std::fmt::Display;

const NAMED: usize = 5;

/// Lists the first few items, as in "a, b, c, d, e and 3 more".
pub(crate) fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = items.by_ref().take(NAMED).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// Quotes one word of a command that someone will paste into a shell.
pub fn quoted(word: &str) -> String {
    let word = word.replace('\0', "");
    shlex::try_quote(&word).expect("only a NUL cannot be quoted").into_owned()
}
