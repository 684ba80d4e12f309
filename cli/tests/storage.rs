//! Runs the binary as an operator would, up to the point where a node would serve.

use std::path::Path;
use std::process::Command;

const SETTINGS: &str = "process.roles=broker,controller\nnode.id=1\nlog.dirs=data\n\
    controller.quorum.bootstrap.servers=localhost:9093\ncontroller.listener.names=CONTROLLER\n\
    listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093\n";

/// Runs the binary, and returns its exit code and all that it printed.
fn penstock(dir: &Path, line: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_penstock"));
    let output = command.args(line.split(' ')).current_dir(dir).env_clear().output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

#[test]
fn each_step_of_a_first_set_up_says_what_happened_or_what_to_do() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("s.properties"), SETTINGS).unwrap();
    let (_, id) = penstock(dir.path(), "storage random-uuid");
    assert_eq!(id.trim().len(), 22);
    let format = format!("storage format -c s.properties -t {}", id.trim());
    for (line, code, words) in [
        ("start missing.properties".into(), 1, "error: cannot read missing.properties"),
        ("start --override node.id".into(), 1, "KEY=VALUE"),
        ("start --override node.id=x".into(), 1, "error: --override: node.id cannot be \"x\""),
        ("start s.properties".into(), 1, "error: data is not formatted"),
        (format.clone(), 1, "--standalone"),
        (format!("{format} -s -N"), 1, "cannot be used with"),
        (format!("{format} -s -r new"), 1, "such as 3.9"),
        (format!("{format} -s --feature version=1"), 1, "metadata.version"),
        (format!("{format} -s --release-version 3.9-IV0 -f group.version=1"), 0, "Formatted data"),
        (format!("{format} -s"), 1, "--ignore-formatted"),
        (format!("{format} -s -g"), 0, "already formatted"),
        ("start s.properties --override node.id=2".into(), 1, "belongs to node 1"),
    ] {
        let (got, printed) = penstock(dir.path(), &line);
        assert!(got == code && printed.contains(words), "{line}: exit {got}, {printed}");
    }
}
