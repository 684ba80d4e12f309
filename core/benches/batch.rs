//! What a produced byte costs before it reaches a log: its checksum, its checks and its codec.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use penstock_core::Codec;
use penstock_core::batch::{BatchBuilder, BatchConfig, LogValidator, crc32c, decompress};

const BATCH_BYTES: usize = 128 << 10;

/// Values that are half random and half zeros.
fn records(value_bytes: usize) -> BatchBuilder {
    let (mut rng, mut value) = (fastrand::Rng::with_seed(1), vec![0; value_bytes]);
    (0..BATCH_BYTES / value_bytes).fold(BatchBuilder::default(), |builder, _| {
        rng.fill(&mut value[..value_bytes / 2]);
        builder.record(0, None, Some(&value))
    })
}

fn checksum(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("checksum");
    for size in [1 << 10, 16 << 10, 1 << 20] {
        let bytes = vec![7; size];
        group.throughput(Throughput::Bytes(size as u64));
        group.bench_function(size.to_string(), |b| b.iter(|| crc32c(black_box(&bytes))));
    }
}

fn validation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("validation");
    let (config, mut scratch) = (BatchConfig::default(), Vec::new());
    let mut validator = LogValidator {
        wall_ms: 0,
        allows_zstd: true,
        max_decompressed_bytes: usize::MAX,
        work_left: usize::MAX,
        faults_left: 100,
        scratch: &mut scratch,
    };
    for value_bytes in [100, 1024] {
        let bytes = Bytes::from(records(value_bytes).build(Codec::None).to_vec());
        group.throughput(Throughput::Bytes(bytes.len() as u64));
        group.bench_function(BenchmarkId::new("value-bytes", value_bytes), |b| {
            b.iter(|| validator.validate(bytes.clone(), &config).unwrap());
        });
    }
}

fn codecs(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    let (builder, mut scratch) = (records(1024), Vec::new());
    group.throughput(Throughput::Bytes(BATCH_BYTES as u64));
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let name = format!("{codec:?}").to_lowercase();
        group.bench_function(BenchmarkId::new("compress", &name), |b| {
            b.iter_batched(|| builder.clone(), |it| it.build(codec), BatchSize::PerIteration);
        });
        let compressed = builder.clone().build(codec).records;
        group.bench_function(BenchmarkId::new("decompress", &name), |b| {
            b.iter(|| decompress(codec, &compressed, 2 * BATCH_BYTES, &mut scratch).unwrap().len());
        });
    }
}

criterion_group!(benches, checksum, validation, codecs);
criterion_main!(benches);
