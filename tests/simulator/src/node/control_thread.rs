//! A node's control thread: simulated links and a simulated Raft log, behind [`ControlIo`].

use bytes::Bytes;
use penstock_broker::{Control, ControlIo, Message};
use penstock_controller::{Input, LinkId, Transport};
use penstock_core::metadata::RaftState;
use penstock_core::{Endpoint, Now};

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

struct Io<'a> {
    me: Actor,
    links: &'a mut Vec<(LinkId, Socket)>,
    shared: &'a mut Shared,
    stage: &'a mut Stage,
}

impl ControlThread {
    pub fn new(control: Control) -> Self {
        Self { control, mailbox: Vec::new(), links: Vec::new() }
    }

    pub fn turn(&mut self, shared: &mut Shared, stage: &mut Stage) -> Result<(), Exit> {
        let (me, now) = (Actor::Control(shared.run.node), shared.now(stage));
        self.take_letters(now);
        self.read_links(now, stage);
        let turn = self.control.turn(now, &mut Io { me, links: &mut self.links, shared, stage });
        shared.wake(me, turn.map_err(Exit::Fatal)?.ok_or(Exit::Stopped)?, stage);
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
}

impl Transport for Io<'_> {
    fn connect(&mut self, link: LinkId, endpoint: Endpoint, _: bool) {
        self.links.push((link, self.stage.dial(self.me, endpoint.port)));
    }

    fn send(&mut self, link: LinkId, bytes: Bytes) {
        if let Some((_, socket)) = self.links.iter().find(|open| open.0 == link) {
            self.stage.send(*socket, Packet::Frame(bytes));
        }
    }

    fn close(&mut self, link: LinkId) {
        let closed = self.links.extract_if(.., |open| open.0 == link);
        closed.for_each(|(_, socket)| self.stage.close(socket));
    }

    fn persist(&mut self, seq: u64, write: RaftState) {
        self.shared.submit(self.me, DiskWork::Persist(seq, write), self.stage);
    }
}

impl ControlIo for Io<'_> {
    fn post(&mut self, shard: usize, message: Message) {
        let to = Actor::Shard(self.shared.run.node, shard);
        self.shared.post(self.me, to, Letter::Messages(vec![message]), self.stage);
    }

    fn start_listening(&mut self) {
        self.shared.become_ready(self.stage);
    }

    fn stop_listening(&mut self) {
        self.shared.is_listening = false;
    }
}
