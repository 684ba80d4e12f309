//! Reads a new password. A password is never a flag, since the process list and the shell's history
//! would show it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

const MAX_BYTES: usize = 4096;

/// Reads the password from the file, or else from a prompt if there is a terminal, or else from
/// standard input.
pub fn read(file: Option<&Path>, user: &str) -> Result<String> {
    let text = match file {
        Some(path) => File::open(path)
            .and_then(read_all)
            .with_context(|| format!("cannot read {}", path.display()))?,
        None if io::stdin().is_terminal() => prompt(user)?,
        None => read_all(io::stdin()).context("cannot read the password from standard input")?,
    };
    ensure!(text.len() <= MAX_BYTES, "the password is longer than {MAX_BYTES} bytes");
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
    ensure!(!password.is_empty(), "the password is empty");
    ensure!(!password.contains(['\n', '\r', '\0']), "the password must be one line of text");
    Ok(password.into())
}

fn read_all(source: impl Read) -> io::Result<String> {
    io::read_to_string(source.take(MAX_BYTES as u64 + 1))
}

fn prompt(user: &str) -> Result<String> {
    let terminal = io::stdin();
    let usual = tcgetattr(&terminal).context("cannot hide what is typed")?;
    let mut hidden = usual.clone();
    hidden.local_flags.remove(LocalFlags::ECHO);
    hidden.local_flags.insert(LocalFlags::ECHONL);
    tcsetattr(&terminal, SetArg::TCSAFLUSH, &hidden).context("cannot hide what is typed")?;
    let ask = |question: &str| {
        write!(io::stderr(), "{question}: ")?;
        let mut answer = String::new();
        terminal.read_line(&mut answer).map(|_| answer)
    };
    let answers = ask(&format!("Password for {user}")).and_then(|it| Ok((it, ask("Again")?)));
    tcsetattr(&terminal, SetArg::TCSANOW, &usual).context("cannot restore the terminal")?;
    let (first, second) = answers.context("cannot read the password")?;
    ensure!(first == second, "the passwords differ, so nothing changed");
    Ok(first)
}
