//! A disk profile as one HTML page of charts.

use std::path::Path;
use std::time::Duration;

use penstock_bench::Host;
use penstock_bench::page::{Axis, Chart, Line, Page, Stroke, Tile, this_command};
use penstock_client::units::{show_duration, show_size};
use penstock_host::{Root, mounts};
use penstock_tuning::disk::{Access, Estimate, Job, Measurement, Pattern, Plan, Profile};
use penstock_tuning::quoted;

use super::conclusions;
use super::rows::{self, latency, rate};

const MIB: f64 = (1 << 20) as f64;

pub fn page(dir: &Path, plan: &Plan, profile: &Profile) -> String {
    let mut page = Page::new("Penstock disk profile", jiff::Timestamp::now().as_millisecond());
    page.command(&this_command());
    facts(&mut page, dir, plan, profile);
    rows::notes(profile).iter().for_each(|note| page.note(note));
    if let Some(table) = rows::table(profile, true) {
        page.heading("By queue depth, on io_uring");
        page.charts(sweep_charts(plan, profile));
        page.fold("The figures of these charts", |page| page.table(&table));
    }
    if let Some(table) = rows::table(profile, false) {
        page.heading("One request at a time");
        bars(&mut page, profile);
        page.fold("The figures, with latencies", |page| page.table(&table));
    }
    page.details("The same measurements in fio", &fio_commands(dir, plan, profile));
    conclude(&mut page, profile);
    page.finish()
}

fn facts(page: &mut Page, dir: &Path, plan: &Plan, profile: &Profile) {
    let host = Host::this();
    let mount = || {
        let (all, dir) = (mounts::read(&Root::host()).ok()?, dir.canonicalize().ok()?);
        mounts::holding(&all, &dir).map(|mount| format!(", {} on {}", mount.kind, mount.source))
    };
    let model = host.cpu_model.as_deref().unwrap_or(&host.name);
    let (size, time) = (show_size(profile.file_bytes), show_duration(plan.time));
    page.facts(&[
        &[
            ("Directory", format!("{}{}", dir.display(), mount().unwrap_or_default())),
            ("Limits", format!("a file of {size}, and up to {time} for each measurement")),
        ],
        &[
            ("Host", format!("{model}, Linux {}", host.kernel)),
            ("Penstock", host.penstock_version.clone()),
        ],
    ]);
}

/// A throughput chart and a latency chart for each kind of request. Colour tells the direction.
fn sweep_charts(plan: &Plan, profile: &Profile) -> Vec<Chart> {
    let reads_and_writes = [(Access::Read, "read"), (Access::Write, "write")];
    let kinds = [
        ("Sequential 128 KiB, direct", Pattern::Sequential, &reads_and_writes[..], "MiB/s"),
        ("Random 4 KiB, direct", Pattern::Random, &reads_and_writes, "IOPS"),
        ("4 KiB append and fdatasync", Pattern::Sequential, &[(Access::Sync, "sync")], "Syncs/s"),
    ];
    let charts = kinds.into_iter().flat_map(|(title, pattern, accesses, unit)| {
        let (mut throughputs, mut latencies) = (Vec::new(), Vec::new());
        for &(access, name) in accesses {
            let line = |suffix: &str, value: &dyn Fn(Job, &Measurement) -> Option<f64>| {
                let steps = profile.measurements();
                let steps = steps.filter(|(job, _)| (job.access, job.pattern) == (access, pattern));
                let points =
                    steps.filter_map(|(job, it)| Some((job.queue_depth?.into(), value(job, it)?)));
                Line::new(&format!("{name}{suffix}"), access as usize, points)
            };
            let scale = |job: Job| if unit == "MiB/s" { MIB } else { job.block_bytes() as f64 };
            let millis = |time: Duration| Some(time.as_secs_f64() * 1e3);
            throughputs.push(line("", &|job, it| Some(it.bytes_per_second() / scale(job))));
            let fio = line(", fio", &|job, it| Some(it.fio_bytes_per_second? / scale(job)));
            throughputs.push(fio.with_stroke(Stroke::Dotted));
            latencies.push(line(" p50", &|_, it| millis(it.p50)));
            latencies.push(line(" p99", &|_, it| millis(it.p99)).with_stroke(Stroke::Dashed));
        }
        let is_sync = accesses[0].0 == Access::Sync;
        let label = if is_sync { "Files syncing at once" } else { "Queue depth" };
        let ticks = plan.queue_depths.iter().map(|depth| (f64::from(*depth), depth.to_string()));
        let x = Axis::logarithmic(label).with_ticks(ticks);
        let y = Axis::logarithmic("Latency, ms");
        [
            Chart::new(&format!("{title}: throughput"), x.clone(), Axis::linear(unit), throughputs),
            Chart::new(&format!("{title}: latency"), x, y, latencies),
        ]
    });
    charts.collect()
}

fn bars(page: &mut Page, profile: &Profile) {
    let bars = |pattern, value: fn(&Measurement) -> f64| {
        let jobs = profile.measurements().filter(|(job, _)| {
            job.queue_depth.is_none() && job.access != Access::Sync && job.pattern == pattern
        });
        let bars = jobs.map(|(job, it)| {
            let name = format!("{:?}, {:?}", job.access, job.mode).to_lowercase();
            (name, job.access as usize, value(it))
        });
        bars.collect::<Vec<_>>()
    };
    let sequential = bars(Pattern::Sequential, |it| it.bytes_per_second() / MIB);
    let random = bars(Pattern::Random, Measurement::operations_per_second);
    let charts = [("Sequential 1 MiB, in MiB/s", sequential), ("Random 4 KiB, in IOPS", random)];
    page.bars(charts.into_iter().filter(|(_, bars)| !bars.is_empty()));
}

/// A shell script that repeats each measurement in fio, in the profile's order.
fn fio_commands(dir: &Path, plan: &Plan, profile: &Profile) -> String {
    let mut script = format!(
        "# penstock profile disk --fio runs these and compares the results.\n\
         dir=$(mktemp -d -p {})\n\
         run() {{ (cd \"$dir\" && fio --name=check --runtime={}ms --ioengine=psync \
         --fallocate=none --iomem_align=4096 \"$@\"); }}\n",
        quoted(&dir.to_string_lossy()),
        plan.time.as_millis().max(1)
    );
    for job in plan.jobs() {
        if profile.measurements().any(|(measured, _)| measured == job) {
            let size = profile.span_bytes(job) / u64::from(job.files());
            script += &format!("\n# {job}\nrun --size={size} {}\n", job.fio_options());
            if job.access == Access::Sync {
                script += "rm \"$dir\"/check.*\n";
            }
        }
    }
    script + "\nrm -r \"$dir\""
}

fn conclude(page: &mut Page, profile: &Profile) {
    let estimate = Estimate::of(profile);
    page.heading(conclusions::HEADING);
    let rates = [
        (estimate.ingest_bytes_per_second, "sustained ingest"),
        (estimate.peak_ingest_bytes_per_second, "ingest at the most"),
    ];
    let rates = rates.into_iter().filter_map(|(it, caption)| Some(Tile::new(rate(it?), caption)));
    let flushes = estimate.flushes.first().into_iter().flat_map(|(_, sync)| {
        [(sync.p50, "p50"), (sync.p99, "p99")].map(|(time, percentile)| {
            Tile::new(latency(time), format!("added by flush.messages=1, at {percentile}"))
        })
    });
    page.tiles(rates.chain(flushes));
    conclusions::paragraphs(profile, &estimate).iter().for_each(|text| page.paragraph(text));
    conclusions::flush_table(&estimate).iter().for_each(|table| page.table(table));
}
