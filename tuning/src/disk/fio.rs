//! Runs a job in fio, on the profile's own files. Those have no names, so fio opens them through
//! `/proc`.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use penstock_host::check_interrupt;
use serde_json::Value;

use super::job::{Access, Job};

/// The options of every job. Without `--create_on_open`, fio would try to replace a short file.
const COMMON_OPTIONS: &str = "--output-format=json --thread --group_reporting --ioengine=psync \
                              --fallocate=none --iomem_align=4096 --create_on_open=1";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn check() -> Result<()> {
    let version = Command::new("fio").arg("--version").output();
    version.map(drop).context("--fio needs fio, which cannot be run. Install it")
}

/// Returns fio's throughput, in bytes a second, over `span_bytes` of each file.
pub fn run(files: &[File], job: Job, span_bytes: u64, time: Duration) -> Result<f64> {
    let (mut stdout, mut stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut command = Command::new("fio");
    command.args(COMMON_OPTIONS.split(' ')).args(job.fio_options_per_file().split(' '));
    command.arg(format!("--size={span_bytes}"));
    // To fio, a time of zero means no limit.
    command.arg(format!("--runtime={}ms", time.as_millis().max(1)));
    for file in files {
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        command.arg("--name=check").arg(format!("--filename={path}"));
    }
    let child = command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn();
    let status = wait(child.context("cannot run fio")?)?;
    let (output, errors) = (read(&mut stdout)?, read(&mut stderr)?);
    let cause = errors.lines().chain(output.lines()).next().unwrap_or_default();
    ensure!(status.success(), "fio ended with {status}: {cause}");
    throughput(&output, job.access).context("fio printed no throughput")
}

/// Waits for fio, and kills it if the user interrupts the profile.
fn wait(mut child: Child) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if check_interrupt().is_err() {
            child.kill()?;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn read(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    io::read_to_string(file)
}

/// Reads the throughput from fio's JSON, which may follow lines of notes.
fn throughput(output: &str, access: Access) -> Option<f64> {
    let report: Value = serde_json::from_str(&output[output.find('{')?..]).ok()?;
    let direction = if access == Access::Read { "read" } else { "write" };
    report["jobs"][0][direction]["bw_bytes"].as_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_throughput_is_that_of_the_jobs_direction() {
        let output = r#"note: queue depth will be capped at 1
            {"jobs": [{"read": {"bw_bytes": 0}, "write": {"bw_bytes": 4096}}]}"#;
        assert_eq!(throughput(output, Access::Sync), Some(4096.0));
        assert_eq!(throughput(output, Access::Read), Some(0.0));
        assert_eq!(throughput("fio: no such engine", Access::Read), None);
        assert_eq!(throughput(r#"{"jobs": []}"#, Access::Read), None);
    }
}
