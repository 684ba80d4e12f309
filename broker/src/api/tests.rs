use super::*;

pub(super) fn recode<R: Handler>(mut bytes: Bytes, version: i16) -> anyhow::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    R::decode(&mut bytes, version)?.encode(&mut encoded, version)?;
    Ok(encoded)
}

fn samples() -> impl Iterator<Item = (&'static Api, i16, bool, Vec<u8>)> {
    let versions =
        APIS.iter().flat_map(|api| (api.versions.min..=api.versions.max).map(move |v| (api, v)));
    versions.flat_map(|(api, version)| {
        let is_flexible = (api.header_version)(version) > 1;
        (0..10).map(move |seed| {
            let rng = &mut fastrand::Rng::with_seed(seed);
            (
                api,
                version,
                is_flexible,
                invent(&Field::Struct(api.shape), version, is_flexible, rng),
            )
        })
    })
}

#[test]
fn every_shape_is_the_one_that_the_codec_reads_and_writes() {
    for (api, version, is_flexible, bytes) in samples() {
        let recoded = (api.recode)(bytes.clone().into(), version);
        assert_eq!(recoded.unwrap(), bytes, "API {} v{version}", api.key);
        let mut walker = Walker::new(&bytes, version, is_flexible, 1000);
        assert_eq!((walker.walk(api.shape), walker.rest()), (Ok(()), &[][..]));
    }
}

/// If a shape and the codec disagreed, the codec would try to reserve gigabytes, and abort this
/// test.
#[test]
fn whatever_the_walk_passes_is_safe_to_decode() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut passed = 0;
    for (api, version, is_flexible, sample) in samples().filter(|sample| !sample.3.is_empty()) {
        for _ in 0..50 {
            let mut bytes = sample.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..bytes.len());
                bytes[at] = [0, 1, 2, 0x7f, 0xff][rng.usize(..5)];
            }
            let mut walker = Walker::new(&bytes, version, is_flexible, 1000);
            if walker.walk(api.shape).is_ok() {
                let walked = bytes.len() - walker.rest().len();
                if let Err(error) = (api.recode)(Bytes::copy_from_slice(&bytes[..walked]), version)
                {
                    let error = format!("{error:#}");
                    assert!(
                        !error.contains("Not enough bytes"),
                        "API {} v{version}: {error}",
                        api.key
                    );
                }
                passed += 1;
            }
        }
    }
    assert!(passed > 10_000);
}

#[test]
fn a_length_that_no_bytes_back_or_too_many_items_end_the_walk() {
    let walk = |bytes: &[u8]| Walker::new(bytes, 1, false, 2).walk(MetadataRequest::SHAPE);
    assert_eq!(walk(&[0x7f, 0xff, 0xff, 0xff, 0, 0]), Err(Fault::Length));
    assert_eq!(walk(&[0, 0, 0, 3, 0, 0, 0, 0, 0, 0]), Err(Fault::TooMany(2)));
}

#[test]
fn the_manual_lists_the_apis_that_are_served() {
    const MARKER: &str =
        "<!-- Generated from here on: UPDATE_DOCS=1 cargo test -p penstock-broker -->\n";
    let rows = APIS.iter().map(|api| {
        let (name, VersionRange { min, max }) = (ApiKey::try_from(api.key).unwrap(), api.served());
        let versions = if min == max { min.to_string() } else { format!("{min} to {max}") };
        format!("| {} | {name:?} | {versions} |\n", api.key)
    });
    let table = format!("\n| Key | API | Versions |\n|---|---|---|\n{}", rows.collect::<String>());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/compatibility.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, listed) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, [prose, MARKER, &table].concat()).unwrap();
    } else {
        assert!(listed == table, "run UPDATE_DOCS=1 cargo test -p penstock-broker");
    }
}

/// Makes up a message of a shape, so that a test can hold the shape against the codec.
fn invent(field: &Field, version: i16, is_flexible: bool, rng: &mut fastrand::Rng) -> Vec<u8> {
    let length = rng.usize(1..4);
    let prefix = |width: usize| match is_flexible {
        true => vec![length as u8 + 1],
        false => length.to_be_bytes()[8 - width..].to_vec(),
    };
    let mut inner = |field: &Field| invent(field, version, is_flexible, rng);
    match field.at(version) {
        // Ones are a valid value of every type, and the default of none.
        Some(Field::Fixed(size)) => vec![1; *size],
        Some(Field::Text) => [prefix(2), vec![b'a'; length]].concat(),
        Some(Field::Maybe(field)) => [vec![1], inner(field)].concat(),
        Some(Field::Blob) => [prefix(4), vec![7; length]].concat(),
        Some(Field::Each(element)) => {
            prefix(4).into_iter().chain((0..length).flat_map(|_| inner(element))).collect()
        }
        Some(Field::Struct(fields)) => {
            let mut bytes: Vec<u8> = fields.iter().flat_map(&mut inner).collect();
            let tags = fields.iter().filter_map(|field| match field.at(version)? {
                Field::Tag(tag, value) => Some((*tag as u8, inner(value))),
                _ => None,
            });
            let tags: Vec<_> = tags.chain([(99, vec![5; length])]).collect();
            if is_flexible {
                bytes.push(tags.len() as u8);
                for (tag, value) in tags {
                    bytes.extend([tag, value.len() as u8].into_iter().chain(value));
                }
            }
            bytes
        }
        Some(Field::Tag(..) | Field::During(..)) | None => Vec::new(),
    }
}
