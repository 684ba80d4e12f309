//! Fuzz targets for everything that Penstock reads. Each takes any bytes, and panics only on a bug.

mod batches;
mod cluster;
mod messages;
mod properties;
mod requests;
mod segments;
mod share_requests;

use std::path::Path;

use kafka_protocol::protocol::{Request, StrBytes};
use penstock_protocol::encode_request;
use penstock_protocol::frame::PREFIX_BYTES;

const TOPIC: StrBytes = StrBytes::from_static_str("topic-00000000");

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Valid inputs to start from, besides those in `corpus/NAME`.
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: [Target; 5] = [
    Target { name: "requests", run: requests::run, seeds: requests::seeds },
    Target { name: "batches", run: batches::run, seeds: batches::seeds },
    Target { name: "segments", run: segments::run, seeds: segments::seeds },
    Target { name: "messages", run: messages::run, seeds: messages::seeds },
    Target { name: "properties", run: properties::run, seeds: properties::seeds },
];

impl Target {
    /// Returns the target that `FUZZ_TARGET` names, and writes its corpus to `FUZZ_CORPUS`.
    pub fn from_environment() -> &'static Self {
        let [name, dir] = ["FUZZ_TARGET", "FUZZ_CORPUS"].map(|key| std::env::var(key).expect(key));
        let target = TARGETS.iter().find(|target| target.name == name).expect("a target's name");
        for (number, input) in target.corpus().iter().enumerate() {
            std::fs::write(format!("{dir}/seed-{number}"), input).expect("a writable FUZZ_CORPUS");
        }
        target
    }

    fn corpus(&self) -> Vec<Vec<u8>> {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        let mut paths: Vec<_> =
            dir.read_dir().into_iter().flatten().flatten().map(|it| it.path()).collect();
        paths.sort();
        let stored = paths.iter().map(|path| std::fs::read(path).expect("a readable corpus"));
        (self.seeds)().into_iter().chain(stored).collect()
    }
}

/// Splits an input into pieces that each have a 16-bit length prefix. The last may be short.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (size, rest) = input.split_first_chunk()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*size).into()));
        Some(piece)
    })
}

fn frame<R: Request>(request: &R, version: i16) -> Vec<u8> {
    encode_request(request, version, 0, "").expect("the request is valid")[PREFIX_BYTES..].into()
}

fn joined<T: AsRef<[u8]>>(pieces: &[T]) -> Vec<u8> {
    let sized = |piece: &T| [&(piece.as_ref().len() as u16).to_be_bytes(), piece.as_ref()].concat();
    pieces.iter().flat_map(sized).collect()
}

#[test]
fn every_target_takes_its_corpus_whole_and_damaged() {
    let mut rng = fastrand::Rng::with_seed(1);
    for target in &TARGETS {
        let corpus = target.corpus();
        assert!(corpus.len() > 1, "{} has no corpus", target.name);
        for mut input in corpus {
            (target.run)(&input);
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..);
            (target.run)(&input);
        }
    }
}
