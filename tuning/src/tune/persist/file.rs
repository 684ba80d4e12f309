//! What the three files share: a preamble, then one line for each setting under a comment.

/// The line that marks a file as one that `tune` may update.
pub const FIRST_LINE: &str =
    "# Written by penstock tune, which keeps your edits to other settings.";

pub struct Format {
    /// The file's path below `/etc`.
    pub path: &'static str,
    /// The text between the first line and the settings.
    pub preamble: &'static str,
    /// The part of a line that names its setting, without the value.
    pub setting_of: fn(&str) -> Option<&str>,
}

pub struct Entry {
    pub comment: String,
    pub line: String,
}

impl Format {
    pub fn installed_path(&self) -> String {
        format!("/etc/{}", self.path)
    }

    /// Adds entries to a file's earlier text. An entry replaces the line that has its setting.
    /// Returns `None` if there is neither an earlier text nor an entry.
    pub fn compose<'a>(
        &self,
        earlier: Option<String>,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Option<String> {
        let mut entries = entries.peekable();
        let fresh = || format!("{FIRST_LINE}\n{}", self.preamble);
        let text = earlier.or_else(|| entries.peek().map(|_| fresh()))?;
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        for Entry { comment, line } in entries {
            let setting = (self.setting_of)(line);
            let is_same = |old: &&mut String| {
                !old.starts_with('#') && setting.is_some() && (self.setting_of)(old) == setting
            };
            match lines.iter_mut().rfind(is_same) {
                Some(old) => old.clone_from(line),
                None => lines.extend([String::new(), format!("# {comment}"), line.clone()]),
            }
        }
        Some(lines.join("\n") + "\n")
    }
}
