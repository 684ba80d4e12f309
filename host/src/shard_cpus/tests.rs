//! The numbering of each machine here is that of a recording in hwloc's test suite.

use std::fs;

use super::*;

struct Machine {
    /// Each NUMA node, with its list of CPUs.
    nodes: &'static [(usize, &'static str)],
    /// The hardware threads of a CPU's core.
    core: fn(usize) -> String,
    card_node: i32,
}

const XEON_WITH_TWO_SOCKETS: Machine = Machine {
    nodes: &[(0, "0-7,16-23"), (1, "8-15,24-31")],
    core: |cpu| format!("{},{}", cpu % 16, cpu % 16 + 16),
    card_node: 0,
};
const XEON_WITH_INTERLEAVED_NODES: Machine = Machine {
    nodes: &[
        (0, "0,4,8,12,16,20,24,28,32,36"),
        (1, "1,5,9,13,17,21,25,29,33,37"),
        (2, "2,6,10,14,18,22,26,30,34,38"),
        (3, "3,7,11,15,19,23,27,31,35,39"),
    ],
    core: |cpu| cpu.to_string(),
    card_node: 2,
};
const POWER9_WITH_GPU_MEMORY: Machine = Machine {
    nodes: &[(0, "0-87"), (8, "88-175"), (250, ""), (251, "")],
    core: |cpu| format!("{}-{}", cpu / 4 * 4, cpu / 4 * 4 + 3),
    card_node: -1,
};
const HYBRID_WITH_ONE_NODE: Machine = Machine {
    nodes: &[(0, "0-19")],
    core: |cpu| if cpu < 12 { format!("{}-{}", cpu & !1, cpu | 1) } else { cpu.to_string() },
    card_node: -1,
};
const ARM_WITH_128_CORES: Machine = Machine {
    nodes: &[(0, "0-31"), (1, "32-63"), (2, "64-95"), (3, "96-127")],
    core: |cpu| cpu.to_string(),
    card_node: -1,
};

impl Machine {
    /// The shards' CPUs and NUMA nodes, for a process that may run on the `allowed` CPUs. The network
    /// card has two queues, on CPUs 0 and 17.
    fn shards(
        &self,
        allowed: impl IntoIterator<Item = usize>,
        quota: usize,
        settings: ShardSettings,
    ) -> Result<(Vec<usize>, Vec<usize>)> {
        let (dir, allowed) = (tempfile::tempdir()?, Vec::from_iter(allowed));
        let write = |path: &str, text: &str| {
            let path = dir.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap()
        };
        for (node, cpus) in self.nodes {
            write(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
        }
        for &cpu in &allowed {
            let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            write(&path, &(self.core)(cpu));
        }
        write("sys/class/net/eth0/operstate", "up");
        write("sys/class/net/eth0/device/numa_node", &self.card_node.to_string());
        write("proc/interrupts", " 40: 9 eth0-TxRx-0\n 41: 9 eth0-TxRx-1\n 42: 9 eth0-config\n");
        for (irq, cpus) in [(40, "0"), (41, "17"), (42, "0-15")] {
            write(&format!("sys/class/net/eth0/device/msi_irqs/{irq}"), "msix");
            write(&format!("proc/irq/{irq}/smp_affinity_list"), cpus);
        }
        let shards = choose(&Root::at(dir.path())?, &allowed, quota, &settings)?;
        let nodes = shards.iter().filter_map(|shard| shard.numa_node).collect();
        Ok((shards.iter().map(|shard| shard.cpu).collect(), nodes))
    }
}

fn count(count: usize) -> ShardSettings<'static> {
    ShardSettings { count: Some(count), ..ShardSettings::default() }
}

#[test]
fn by_default_every_cpu_has_a_shard_and_a_nodes_shards_are_adjacent() {
    let (cpus, nodes) = XEON_WITH_TWO_SOCKETS.shards(0..32, 32, Default::default()).unwrap();
    assert!(cpus.into_iter().eq([0..8, 16..24, 8..16, 24..32].into_iter().flatten()));
    assert_eq!(nodes, [[0; 16], [1; 16]].concat());
    let (cpus, nodes) = ARM_WITH_128_CORES.shards(0..128, 128, Default::default()).unwrap();
    assert!(cpus.into_iter().eq(0..128) && nodes.into_iter().eq((0..128).map(|cpu| cpu / 32)));
}

#[test]
fn fewer_shards_take_whole_cores_and_begin_beside_the_network_card() {
    assert!(XEON_WITH_TWO_SOCKETS.shards(0..32, 32, count(12)).unwrap().0.into_iter().eq(0..12));
    let by_quota = XEON_WITH_INTERLEAVED_NODES.shards(0..40, 3, Default::default()).unwrap();
    assert_eq!(by_quota, (vec![2, 6, 10], vec![2; 3]));
    let hybrid = HYBRID_WITH_ONE_NODE.shards(0..20, 20, count(8)).unwrap();
    assert_eq!(hybrid, (vec![0, 2, 4, 6, 8, 10, 12, 13], vec![]));
}

#[test]
fn without_smt_siblings_each_core_that_is_allowed_has_one_shard() {
    let settings = ShardSettings { avoids_smt_siblings: true, ..ShardSettings::default() };
    let power = POWER9_WITH_GPU_MEMORY.shards((1..8).chain(88..96), 64, settings).unwrap();
    assert_eq!(power, (vec![1, 4, 88, 92], vec![0, 0, 8, 8]));
    assert_eq!(HYBRID_WITH_ONE_NODE.shards(0..20, 20, settings).unwrap().0.len(), 14);
}

#[test]
fn a_core_that_serves_a_packet_queue_is_left_free_with_its_siblings() {
    let settings = ShardSettings { avoids_irq_cores: true, ..ShardSettings::default() };
    let (cpus, _) = XEON_WITH_TWO_SOCKETS.shards(0..32, 32, settings).unwrap();
    assert_eq!(Vec::from_iter((0..32).filter(|cpu| !cpus.contains(cpu))), [0, 1, 16, 17]);
    let error = XEON_WITH_TWO_SOCKETS.shards(0..2, 32, settings).unwrap_err().to_string();
    assert!(error.contains("shard.irq.cpus.enable=false leaves no core"), "{error}");
}

#[test]
fn listed_cpus_keep_their_order_and_more_shards_than_cpus_share_them() {
    let listed = |cpus| ShardSettings { listed: Some(cpus), ..ShardSettings::default() };
    let machine = XEON_WITH_TWO_SOCKETS;
    assert_eq!(machine.shards(0..32, 1, listed(&[9, 2])).unwrap(), (vec![9, 2], vec![1, 0]));
    assert_eq!(machine.shards([2, 3, 6], 2, count(4)).unwrap().0, [2, 3, 6, 2]);
    assert!(machine.shards(1..4, 3, listed(&[0])).unwrap_err().to_string().contains("CPU 0"));
}
