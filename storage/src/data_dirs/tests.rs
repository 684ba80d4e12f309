use penstock_config::{Inputs, Isolated, load};
use penstock_core::NodeId;

use super::*;
use crate::disk::{MemoryDisk, RealDisk};

const STATIC: &str = "controller.quorum.voters=1@a:9093";
const DYNAMIC: &str = "controller.quorum.bootstrap.servers=a:9093";

fn from_file(extra: &str) -> NodeConfig {
    let text = format!(
        "process.roles=broker,controller\nnode.id=1\nlog.dirs=/d/one,/d/two\n\
         listeners=PLAINTEXT://:9092,C://:9093\ncontroller.listener.names=C\n{extra}"
    );
    let file = Some(("f", text.as_bytes()));
    load(Inputs { file, env: &[], overrides: &[], host: &Isolated("a") }).unwrap().config
}

fn run_format(disk: &dyn Disk, config: &NodeConfig, voters: InitialVoters) -> Result<Vec<PathBuf>> {
    let options = FormatOptions {
        cluster_id: "c1".into(),
        ignore_formatted: false,
        initial_voters: voters,
        credentials: Vec::new(),
    };
    format(disk, config, &options, &mut fastrand::Rng::new())
}

fn start(disk: &dyn Disk, config: &NodeConfig, cluster_id: Option<&str>) -> Result<DataDirs> {
    open(disk, config, cluster_id, &mut fastrand::Rng::new())
}

fn put(disk: &MemoryDisk, path: &str, contents: &str) {
    disk.create_dir(parent(Path::new(path))).unwrap();
    disk.write(Path::new(path), contents.as_bytes()).unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn formatting_writes_kafkas_file_in_every_directory() {
    let (disk, config) =
        (MemoryDisk::default(), from_file(&format!("{STATIC}\nmetadata.log.dir=/d")));
    assert_eq!(run_format(&disk, &config, InitialVoters::FromSettings).unwrap().len(), 3);
    let dirs = start(&disk, &config, None).unwrap();
    for DataDir { path, id } in dirs.log_dirs.iter().chain([&dirs.metadata_dir]) {
        let text = disk.read(&path.join("meta.properties")).unwrap().unwrap();
        let expected = format!("version=1\ncluster.id=c1\nnode.id=1\ndirectory.id={id}\n");
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }
    assert_eq!((dirs.metadata_dir.path, dirs.voters), ("/d".into(), config.voters));
}

#[test]
fn formatting_again_is_refused_unless_asked_to_fill_in_the_empty_ones() {
    let (disk, config) = (MemoryDisk::default(), from_file(STATIC));
    run_format(&disk, &config, InitialVoters::FromSettings).unwrap();
    disk.remove(Path::new("/d/two")).unwrap();
    assert_refused(run_format(&disk, &config, InitialVoters::FromSettings), "already formatted");
    assert_refused(start(&disk, &config, None), "--cluster-id c1 --ignore-formatted");
    let initial_voters = InitialVoters::FromSettings;
    let options = FormatOptions {
        cluster_id: "c1".into(),
        ignore_formatted: true,
        initial_voters,
        credentials: Vec::new(),
    };
    let formatted = format(&disk, &config, &options, &mut fastrand::Rng::new()).unwrap();
    assert_eq!(formatted, [Path::new("/d/two")]);
}

#[test]
fn the_initial_voters_come_back_at_start() {
    let id = "MDEyMzQ1Njc4OWFiY2RlZg";
    let listed = InitialVoters::Listed(format!("2@[::1]:9093, 1@a:9093:{id}"));
    for (flag, expected) in [
        (InitialVoters::Standalone, &["1@a:9093"][..]),
        (listed.clone(), &["1@a:9093", "2@[::1]:9093"]),
        (InitialVoters::None, &[]),
    ] {
        let (disk, config) = (MemoryDisk::default(), from_file(DYNAMIC));
        run_format(&disk, &config, flag.clone()).unwrap();
        let dirs = start(&disk, &config, None).unwrap();
        let voters: Vec<_> = dirs.voters.iter().map(|(id, at)| format!("{id}@{at}")).collect();
        assert_eq!(voters, expected);
        assert_eq!(dirs.metadata_dir.id.to_string() == id, flag == listed);
    }
}

#[test]
fn a_quorum_that_cannot_work_is_refused() {
    let listed = |text: &str| InitialVoters::Listed(text.into());
    let broker = format!("{DYNAMIC}\nprocess.roles=broker\nlisteners=PLAINTEXT://:9092");
    for (settings, flag, words) in [
        (DYNAMIC, InitialVoters::FromSettings, "--standalone"),
        (DYNAMIC, listed("2@b:9093"), "must include this controller"),
        (DYNAMIC, listed("1@a"), "ID@HOST:PORT:DIRECTORY_ID"),
        (STATIC, listed("1@a:9093,2@b:9093"), "controller.quorum.voters has [1]"),
        (&broker, InitialVoters::Standalone, "lacks controller"),
    ] {
        assert_refused(run_format(&MemoryDisk::default(), &from_file(settings), flag), words);
    }
}

#[test]
fn a_start_formats_only_with_a_cluster_id_or_as_a_lone_node_without_a_file() {
    let disk = MemoryDisk::default();
    put(&disk, "/d/one/lost+found/x", "");
    assert_refused(start(&disk, &from_file(STATIC), None), "is not formatted. Run");
    assert_refused(start(&disk, &from_file(STATIC), Some("a b")), "cannot be a cluster id");
    assert_refused(start(&disk, &from_file(DYNAMIC), Some("c1")), "--standalone");
    assert_eq!(start(&disk, &from_file(STATIC), Some("c1")).unwrap().formatted.len(), 2);

    let lone = NodeConfig::from_pairs(&[("log.dirs", "/lone")]).unwrap();
    let (first, second) = (start(&disk, &lone, None).unwrap(), start(&disk, &lone, None).unwrap());
    assert_eq!((first.cluster_id, first.log_dirs), (second.cluster_id, second.log_dirs));
    assert!(matches!(second.voters[..], [(NodeId(1), _)]));

    let voters = ("controller.quorum.voters", "1@a:9093,2@b:9093");
    let listeners = ("listeners", "PLAINTEXT://:9092,CONTROLLER://:9093");
    let one_of_two = NodeConfig::from_pairs(&[voters, listeners]).unwrap();
    assert_refused(start(&disk, &one_of_two, None), "CLUSTER_ID");
}

#[test]
fn a_foreign_directory_is_refused_and_nothing_is_written() {
    let meta = |version, cluster, node| {
        let id = "directory.id=MDEyMzQ1Njc4OWFiY2RlZg";
        format!("#a comment\nversion={version}\ncluster.id={cluster}\nnode.id={node}\n{id}")
    };
    for (name, contents, words) in [
        ("meta.properties", meta(1, "c2", 1), "belongs to cluster c2, not c1"),
        ("meta.properties", meta(1, "c1", 7), "belongs to node 7, but node.id is 1"),
        ("meta.properties", meta(2, "c1", 1), "format version 2"),
        ("meta.properties", meta(0, "c1", 1), "written by Apache Kafka"),
        ("meta.properties", "version=1".into(), "no valid cluster.id"),
        ("__cluster_metadata-0/x.log", String::new(), "written by Apache Kafka"),
        ("holiday.jpg", String::new(), "such as holiday.jpg"),
    ] {
        let disk = MemoryDisk::default();
        put(&disk, &format!("/d/two/{name}"), &contents);
        assert_refused(start(&disk, &from_file(STATIC), Some("c1")), words);
        assert_eq!(disk.list(Path::new("/d")).unwrap(), ["two"]);
        assert_eq!(disk.list(Path::new("/d/two")).unwrap().len(), 1);
    }
    let disk = MemoryDisk::default();
    put(&disk, "/d/one/meta.properties", &meta(1, "c1", 1));
    put(&disk, "/d/two/meta.properties", &meta(1, "c1", 1));
    assert_refused(start(&disk, &from_file(STATIC), None), "copies of one");
}

#[test]
fn a_format_interrupted_by_power_loss_can_be_run_again() {
    let config = from_file(DYNAMIC);
    let initial_voters = InitialVoters::Standalone;
    let options = FormatOptions {
        cluster_id: "c1".into(),
        ignore_formatted: true,
        initial_voters,
        credentials: Vec::new(),
    };
    for seed in 0..400 {
        let (disk, rng) = (MemoryDisk::default(), &mut fastrand::Rng::with_seed(seed));
        disk.fail_after(Some(seed % 40));
        let finished = format(&disk, &config, &options, rng).is_ok();
        disk.fail_after(None);
        disk.lose_power(rng);
        if !finished {
            format(&disk, &config, &options, rng).unwrap();
        }
        assert_eq!(start(&disk, &config, None).unwrap().voters.len(), 1, "seed {seed}");
    }
}

#[test]
fn a_directory_is_locked_for_as_long_as_it_is_open() {
    let root = tempfile::tempdir().unwrap();
    let config = NodeConfig::from_pairs(&[("log.dirs", root.path().to_str().unwrap())]).unwrap();
    let first = start(&RealDisk, &config, None).unwrap();
    assert_refused(start(&RealDisk, &config, None), "locked by another process");
    drop(first);
    start(&RealDisk, &config, None).unwrap();
}

#[test]
fn a_path_that_cannot_be_written_says_what_to_change() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = NodeConfig::from_pairs(&[("log.dirs", file.path().to_str().unwrap())]).unwrap();
    assert_refused(start(&RealDisk, &config, None), "a directory that it can write to");
}
