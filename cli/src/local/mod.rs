//! `penstock start --nodes`: a cluster on loopback for trying things out, with one child process
//! for each node.

mod directory;
mod layout;
mod supervisor;

use anyhow::Result;

pub use directory::nodes_in;
use layout::Layout;
pub use layout::RESERVED;

pub const DEFAULT_PORT: u16 = 9092;

pub fn run(nodes: u16, first_port: u16, overrides: &[(String, String)]) -> Result<()> {
    let cpus = penstock_host::usable_cpus()?;
    let layout = Layout::new(nodes, first_port, cpus, overrides)?;
    let cluster_id = directory::prepare(&layout)?;
    supervisor::run(&layout, |pids| banner(&layout, &cluster_id, pids))
}

fn banner(layout: &Layout, cluster_id: &str, pids: &[i32]) -> String {
    let (version, last) = (env!("CARGO_PKG_VERSION"), layout.nodes);
    let nodes = if last == 1 { "1 node".into() } else { format!("{last} nodes") };
    let mut text = format!("Penstock {version} is ready: {nodes} of cluster {cluster_id}\n");
    let mut row = |label: &str, value: String| text += &format!("  {label:<11}{value}\n");
    let bootstrap = layout.ids().map(|id| layout.address(id)).collect::<Vec<_>>().join(",");
    row("Bootstrap", bootstrap.clone());
    for (id, pid) in layout.ids().zip(pids) {
        let (address, data) = (layout.address(id), layout::data_dir(id));
        row(&format!("Node {id}"), format!("pid {pid}, {address}, data in {data}"));
    }
    if layout.console(1).is_some() {
        let consoles =
            layout.ids().filter_map(|id| Some(format!("http://{}", layout.console(id)?)));
        row("Console", consoles.collect::<Vec<_>>().join(" "));
    }
    let kcat = format!("kcat -b {bootstrap} -t greetings");
    row("Try", format!("echo hello | {kcat} -P && {kcat} -C -e"));
    if let [_, .., pid] = pids {
        row("Kill one", format!("kill -9 {pid} (the other nodes keep running)"));
        row("Revive it", layout::start_command(last));
    }
    row("Stop", "Ctrl-C".into());
    text
}
