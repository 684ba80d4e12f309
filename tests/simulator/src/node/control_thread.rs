//! Drives a [`Control`], a turn at a time.

use penstock_broker::{Control, ControlOutput};
use penstock_controller::{Input, LinkId, Output};
use penstock_core::Now;

use super::process::{Exit, Shared};
use super::{DiskWork, Letter};
use crate::agenda::Actor;
use crate::network::{Packet, Socket};
use crate::stage::Stage;

pub struct ControlThread {
    pub control: Control,
    pub mailbox: Vec<Letter>,
    links: Vec<(LinkId, Socket)>,
}

impl ControlThread {
    pub fn new(control: Control) -> Self {
        Self { control, mailbox: Vec::new(), links: Vec::new() }
    }

    pub fn turn(&mut self, shared: &mut Shared, stage: &mut Stage) -> Result<(), Exit> {
        let (me, now) = (Actor::Control(shared.run.node), shared.now(stage));
        self.take_letters(now);
        self.read_links(now, stage);
        while let Some(output) = self.control.poll(now) {
            match output {
                ControlOutput::Plane(output) => self.for_plane(output, shared, stage),
                ControlOutput::Shard(shard, message) => {
                    let to = Actor::Shard(shared.run.node, shard.into());
                    shared.post(me, to, Letter::Messages(vec![message]), stage);
                }
                ControlOutput::Ready => shared.become_ready(stage),
                ControlOutput::Leaving => shared.is_listening = false,
                ControlOutput::Stopped(stop) => return Err(Exit::Stopped(stop)),
                ControlOutput::Fatal(reason) => return Err(Exit::Fatal(reason)),
            }
        }
        shared.wake(me, self.control.next_deadline(), stage);
        Ok(())
    }

    fn take_letters(&mut self, now: Now) {
        for letter in self.mailbox.drain(..) {
            let input = match letter {
                Letter::Reports(reports) => {
                    reports.into_iter().for_each(|report| self.control.receive(report, now));
                    continue;
                }
                Letter::Connection(socket, _) => {
                    let link = LinkId::Accepted(socket.number());
                    self.links.push((link, socket));
                    Input::Accepted { link }
                }
                Letter::Persisted(seq) => Input::Persisted { seq },
                Letter::Shutdown => Input::Shutdown,
                Letter::Messages(_) | Letter::Written(..) => unreachable!("it is for a shard"),
            };
            self.control.handle(input, now);
        }
    }

    fn read_links(&mut self, now: Now, stage: &mut Stage) {
        self.links.retain(|&(link, socket)| {
            while let Some(packet) = stage.network.read(socket) {
                let input = match packet {
                    Packet::Connected => Input::Connected { link },
                    Packet::Frame(bytes) => Input::Received { link, bytes },
                    Packet::Refused | Packet::Closed | Packet::Reset => {
                        let refused = matches!(packet, Packet::Refused);
                        self.control.handle(Input::Closed { link, refused }, now);
                        stage.network.abandon(socket);
                        return false;
                    }
                };
                self.control.handle(input, now);
            }
            true
        });
    }

    fn for_plane(&mut self, output: Output, shared: &Shared, stage: &mut Stage) {
        let me = Actor::Control(shared.run.node);
        match output {
            Output::Connect { link, endpoint, .. } => {
                self.links.push((link, stage.dial(me, endpoint.port)));
            }
            Output::Send { link, bytes } => {
                if let Some((_, socket)) = self.links.iter().find(|open| open.0 == link) {
                    stage.send(*socket, Packet::Frame(bytes));
                }
            }
            Output::Close { link } => {
                let closed = self.links.extract_if(.., |open| open.0 == link);
                closed.for_each(|(_, socket)| stage.close(socket));
            }
            Output::Persist { seq, write } => {
                shared.submit(me, DiskWork::Persist(seq, write), stage);
            }
            _ => unreachable!("the rest is not passed on"),
        }
    }
}
