//! `penstock storage dump`: shows and verifies a partition's files.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use penstock_storage::disk::RealDisk;
use penstock_storage::dump::{Detail, DumpError, dump};

#[derive(clap::Args)]
pub struct Args {
    /// A data directory, a partition's directory, or one file in it
    path: PathBuf,
    /// Also print each batch, index entry and producer
    #[arg(long)]
    batches: bool,
    /// Also print each record
    #[arg(long)]
    records: bool,
}

pub fn run(args: Args) -> Result<()> {
    let detail = match (args.records, args.batches) {
        (true, _) => Detail::Records,
        (_, true) => Detail::Batches,
        _ => Detail::Files,
    };
    let mut out = BufWriter::new(std::io::stdout().lock());
    let problems = dump(&RealDisk, &args.path, detail, &mut out);
    match problems.and_then(|problems| Ok(out.flush().map(|()| problems)?)) {
        // A closed pipe, as with `| head`, is not an error.
        Err(DumpError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => bail!("{error}"),
        Ok(0) => Ok(writeln!(out, "No problems found.")?),
        Ok(problems) => bail!("problems found in {}: {problems}", args.path.display()),
    }
}
