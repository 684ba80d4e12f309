//! Turns a command's files and flags into a plan for each set-up and each value of the sweep. All
//! plans are checked before the first one runs.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use penstock_bench::{Plan, Setup, Target, omb};
use penstock_client::Dialer;

use super::Args;
use super::flags::{Flags, Layers, parse_layer};
use super::values::Sweep;
use crate::command_config::{self, CommandConfig};
use crate::output::print_stderr;

/// A search makes up to fourteen runs, so its runs are shorter by default.
const SEARCH_DEFAULTS: [(&str, &str); 2] = [("duration", "5s"), ("warmup", "1s")];
const PLAINTEXT_ONLY: &str =
    "brokers that the benchmark starts speak plaintext. -b names running ones";

/// A driver or workload file, with its meaning.
type OmbFile<'a> = (&'a Path, &'a omb::Translation);

/// What an `--against` changes.
#[derive(Parser)]
#[command(no_binary_name = true, about = None, long_about = None, disable_help_flag = true)]
struct Against {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    command_config: CommandConfig,
    #[arg(skip)]
    words: Vec<String>,
}

impl Against {
    fn parse(text: &str) -> Result<Self> {
        let mut words = shlex::split(text).context("a quotation mark is not closed")?;
        ensure!(!words.is_empty(), "it must be HOST:PORT, or flags");
        if !words[0].starts_with('-') {
            words.insert(0, "-b".into());
        }
        Ok(Self { words: words.clone(), ..parse_layer(words)? })
    }

    /// Whether this sets what the sweep varies. Of a flag that takes KEY=VALUE, that is one key.
    fn sets(&self, sweep: &Sweep) -> bool {
        let key = sweep.values[0].split_inclusive('=').next().filter(|key| key.ends_with('='));
        let start = format!("--{}={}", sweep.flag, key.unwrap_or_default());
        let joined = self.words.windows(2).map(|pair| pair.join("="));
        joined.chain(self.words.clone()).any(|word| word.starts_with(&start))
    }
}

pub fn setups(args: &Args) -> Result<Vec<Setup>> {
    let driver = args.driver.as_deref().map(omb::read_driver).transpose()?.unwrap_or_default();
    let workload = args.workload.as_deref().map(omb::read_workload).transpose()?;
    let files = [
        args.driver.as_deref().zip(Some(&driver)),
        args.workload.as_deref().zip(workload.as_ref()),
    ];
    let files: Vec<_> = files.into_iter().flatten().collect();
    let mut layers = lower_layers(args, &files)?;
    let about = |text: &String| format!("--against '{text}'");
    let parse = |text: &String| Against::parse(text).with_context(|| about(text));
    let others = args.against.iter().map(parse).collect::<Result<Vec<_>>>()?;
    let plan_all = |layers: &[Flags]| {
        let mut all = vec![plans(args, layers, std::slice::from_ref(&args.flags))?];
        for (other, text) in others.iter().zip(&args.against) {
            if let Some(sweep) = args.sweep.as_ref().filter(|sweep| other.sets(sweep)) {
                bail!("{} sets --{}, which --sweep would override", about(text), sweep.flag);
            }
            let upper = [args.flags.under(&other.flags), other.flags.clone()];
            all.push(plans(args, layers, &upper).with_context(|| about(text))?);
        }
        anyhow::Ok(all)
    };
    let mut all = plan_all(&layers).map_err(|error| with_keys(error, &files))?;
    // The default number of threads depends on where the brokers are, and would make the loads differ.
    let chooses = [false].into_iter().chain(others.iter().map(|it| it.flags.threads.is_some()));
    let defaults = all.iter().zip(chooses).filter(|(_, chooses)| !chooses);
    let threads = defaults.map(|(plans, _)| plans[0].cores.generator.len()).min().unwrap_or(1);
    if !others.is_empty() {
        layers.insert(0, Flags::one("threads", &threads.to_string())?);
        all = plan_all(&layers)?;
    }

    let is_running = |plans: &[Plan]| matches!(plans[0].target, Target::Running { .. });
    let usual = usual_dialer(args, &driver, all.iter().any(|plans| is_running(plans)))?;
    let own_configs = [None].into_iter().chain(others.iter().map(|it| Some(&it.command_config)));
    for (plans, own) in all.iter_mut().zip(own_configs) {
        let own = own.filter(|config| config.is_from_flag());
        let is_honoured = own.is_none() || is_running(plans);
        ensure!(is_honoured, "--command-config cannot be honoured: {PLAINTEXT_ONLY}");
        let chosen = own.map_or(Ok(usual.clone()), CommandConfig::dialer)?;
        for plan in plans {
            if let Target::Running { dialer, .. } = &mut plan.target {
                *dialer = chosen.clone();
            }
        }
    }
    let names = names(args, &all[0][0])?;
    Ok(all.into_iter().zip(names).map(|(plans, name)| Setup { name, plans }).collect())
}

/// A set-up is named by its `--against`. The first is named by its brokers if the others change those.
fn names(args: &Args, first: &Plan) -> Result<Vec<Option<String>>> {
    if args.against.is_empty() {
        return Ok(vec![None]);
    }
    let mut names = vec![match &first.target {
        Target::Running { bootstrap, .. } if !args.against[0].starts_with('-') => {
            bootstrap[0].to_string()
        }
        _ => "baseline".into(),
    }];
    for text in &args.against {
        ensure!(
            !names.contains(text),
            "--against '{text}' repeats another set-up. --runs repeats runs"
        );
        names.push(text.clone());
    }
    Ok(names.into_iter().map(Some).collect())
}

/// The layers below the command line.
fn lower_layers(args: &Args, files: &[OmbFile]) -> Result<Vec<Flags>> {
    let mut layers = Vec::new();
    for (name, value) in SEARCH_DEFAULTS.into_iter().filter(|_| args.find_max) {
        layers.push(Flags::one(name, value)?);
    }
    for (path, file) in files {
        layers.extend(layers_of(path, file)?);
    }
    Ok(layers)
}

/// Adds to an error the files' keys for the flags that it names.
fn with_keys(error: anyhow::Error, files: &[OmbFile]) -> anyhow::Error {
    let text = format!("{error:#}");
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '-');
    let named: Vec<_> = words.filter_map(|word| word.strip_prefix("--")).collect();
    files.iter().fold(error, |error, (path, file)| {
        let flags = file.flags.iter().filter(|flag| named.contains(&flag.name));
        let keys: BTreeSet<_> = flags.map(|flag| flag.key.clone()).collect();
        match keys.into_iter().reduce(|a, b| format!("{a}, {b}")) {
            Some(keys) => error.context(format!("{} sets {keys}", path.display())),
            None => error,
        }
    })
}

/// One plan, or one for each value of the sweep.
fn plans(args: &Args, lower: &[Flags], upper: &[Flags]) -> Result<Vec<Plan>> {
    let plan = |swept: Option<Flags>| {
        let chooses_rate = upper.iter().chain(&swept).any(|it| it.rate.is_some());
        ensure!(!args.find_max || !chooses_rate, "--find-max chooses the rate");
        let plan = Layers([lower, upper, swept.as_slice()].concat()).plan()?;
        Ok(Plan { start_at: args.start_at, ..plan })
    };
    let Some(sweep) = &args.sweep else { return Ok(vec![plan(None)?]) };
    let swept = |value: &String| {
        let last = Flags::one(&sweep.flag, value)?;
        let is_remote = upper.iter().any(|it| it.bootstrap_server.is_some());
        ensure!(!is_remote || last.nodes.is_none(), "-b starts no nodes");
        plan(Some(last))
    };
    sweep.values.iter().map(swept).collect::<Result<_>>().context("--sweep")
}

/// The TLS and SASL settings for running brokers, from `--command-config` or else from the driver file.
fn usual_dialer(args: &Args, driver: &omb::Translation, is_needed: bool) -> Result<Dialer> {
    let (config, of_driver) = (&args.command_config, &driver.security);
    if !is_needed {
        ensure!(!config.is_from_flag(), "--command-config cannot be honoured: {PLAINTEXT_ONLY}");
        let protocol = of_driver.get("security.protocol").map_or("PLAINTEXT", String::as_str);
        ensure!(
            protocol.eq_ignore_ascii_case("PLAINTEXT"),
            "security.protocol={protocol} cannot be honoured: {PLAINTEXT_ONLY}"
        );
        return Ok(Dialer::default());
    }
    match args.driver.as_deref().filter(|_| !of_driver.is_empty() && !config.is_from_flag()) {
        Some(path) => command_config::dialer_of(of_driver, path),
        None => config.dialer(),
    }
}

fn layers_of(path: &Path, file: &omb::Translation) -> Result<Vec<Flags>> {
    file.warnings
        .iter()
        .for_each(|text| print_stderr(&format!("warning: {}: {text}", path.display())));
    let layer = |flag: &omb::Flag| {
        Flags::one(flag.name, &flag.value)
            .with_context(|| format!("{}: {}", path.display(), flag.key))
    };
    file.flags.iter().map(layer).collect()
}
