//! NUMA nodes, and which of them a thread takes its memory from. If the kernel rejects a memory
//! policy, only locality suffers, so no error is reported.

use std::cell::Cell;
use std::collections::BTreeMap;

use libc::c_ulong;

use crate::{Root, cpu_list};

const NODES: &str = "/sys/devices/system/node";
/// Linux supports at most this many nodes.
const MAX_NODES: usize = 1024;
const WORD_BITS: usize = c_ulong::BITS as usize;

thread_local! {
    static PREFERRED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Each CPU's node. Empty on a kernel without NUMA.
pub(crate) fn nodes_by_cpu(root: &Root) -> BTreeMap<usize, usize> {
    let nodes = root.list(NODES).into_iter();
    let nodes = nodes.filter_map(|name| name.strip_prefix("node")?.parse::<usize>().ok());
    let cpus_of = |node| {
        // A node that has only memory lists no CPU.
        let cpus = cpu_list::read(root, &format!("{NODES}/node{node}/cpulist")).unwrap_or_default();
        cpus.into_iter().map(move |cpu| (cpu.into(), node))
    };
    nodes.filter(|node| *node < MAX_NODES).flat_map(cpus_of).collect()
}

/// Whether the calling thread has a memory policy, such as one from `numactl`.
pub fn has_policy() -> bool {
    let mut mode = libc::MPOL_DEFAULT;
    // SAFETY: the kernel writes one integer to `mode`, and the null mask asks for nothing else.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize)
    };
    mode != libc::MPOL_DEFAULT
}

/// Has the calling thread take new memory, the page cache included, from `node` while that has any.
/// `None` undoes an earlier call. No system call is made unless the choice changes.
pub fn prefer(node: Option<usize>) {
    if PREFERRED.replace(node) == node {
        return;
    }
    let mut mask = [0 as c_ulong; MAX_NODES / WORD_BITS];
    node.into_iter().for_each(|node| mask[node / WORD_BITS] = 1 << (node % WORD_BITS));
    let mode = if node.is_some() { libc::MPOL_PREFERRED } else { libc::MPOL_DEFAULT };
    // SAFETY: the kernel reads one bit less than the number given, which is all of `mask`.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), MAX_NODES + 1) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_shows_a_threads_preferred_node_until_it_is_undone() {
        let Some(&node) = nodes_by_cpu(&Root::host()).values().next() else { return };
        let is_shown = || {
            let maps = std::fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
            maps.contains(&format!(" prefer:{node} "))
        };
        prefer(Some(node));
        assert!(is_shown() && has_policy());
        prefer(None);
        assert!(!is_shown() && !has_policy());
    }
}
