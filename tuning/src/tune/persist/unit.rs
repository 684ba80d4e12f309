//! The settings that neither sysctl.d nor udev covers, as a systemd service that runs once at boot.

use anyhow::{Context, Result, ensure};
use penstock_host::Root;

use super::file::Format;
use crate::quoted;

pub const NAME: &str = "penstock-tune.service";

/// `[Service]` comes last, because settings are added at the file's end.
pub const FORMAT: Format = Format {
    path: "systemd/system/penstock-tune.service",
    preamble: "\
[Unit]
Description=Kernel settings for Penstock
Documentation=man:penstock-tune(1)
# A network card gets its interrupts when it is brought up.
Wants=network-online.target
After=network-online.target
Before=penstock.service

[Install]
WantedBy=multi-user.target

[Service]
Type=oneshot
RemainAfterExit=yes
StandardOutput=null
# A setting that fails is logged in the journal, and stops no other.",
    setting_of: |line| line.split_once(" | tee ").map(|(_, files)| files),
};

/// The line that writes `value` to the files that a shell pattern matches.
pub fn line(pattern: &str, value: &str) -> String {
    let script = format!("echo {} | tee {pattern}", quoted(value));
    format!("ExecStart=-/bin/sh -c \"{}\"", escaped(&script))
}

/// A shell pattern for one of an interrupt's files. Interrupts are numbered anew at each boot, so
/// the pattern goes through the directory that the kernel names after the interrupt's handler.
pub fn interrupt_pattern(root: &Root, irq: &str, file: &str) -> Result<String> {
    let has = |irq: &str, handler: &str| root.exists(format!("/proc/irq/{irq}/{handler}/."));
    let handler = root.list(&format!("/proc/irq/{irq}")).into_iter().find(|name| has(irq, name));
    let handler = handler.context("the interrupt has no name, and its number may change")?;
    let namesakes = root.list("/proc/irq").iter().filter(|irq| has(irq, &handler)).count();
    ensure!(namesakes == 1, "{namesakes} interrupts have the name {handler:?}");
    Ok(format!("/proc/irq/*/{}/../{file}", quoted(&handler)))
}

/// Escapes text for double quotes in a command line, as systemd.syntax(7) and systemd.service(5)
/// describe: `%` starts a specifier, and `$` a variable.
fn escaped(text: &str) -> String {
    let escape = |it: char| match it {
        '"' | '\\' => format!("\\{it}"),
        '%' | '$' => format!("{it}{it}"),
        _ if it.is_ascii_control() => format!("\\x{:02x}", u32::from(it)),
        _ => it.into(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::escaped;

    #[test]
    fn systemd_expands_nothing_in_escaped_text() {
        assert_eq!(escaped("'a\"b\\c' %n ${HOME}\n"), r#"'a\"b\\c' %%n $${HOME}\x0a"#);
    }
}
