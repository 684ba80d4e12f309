//! A node's control thread: simulated links and a simulated Raft log, behind [`ControlIo`].

use bytes::Bytes;
use penstock_broker::{Control, ControlIo, Message};
use penstock_controller::{Input, LinkId, Transport};
use penstock_core::metadata::RaftState;
use penstock_core::{Endpoint, Now};

use super::process::{Exit, Shared};
use crate::actor::Actor;
use crate::environment::{DiskWork, Envelope, Environment, Packet, Socket};

pub struct ControlThread {
    pub control: Control,
    pub mailbox: Vec<Envelope>,
    links: Vec<(LinkId, Socket)>,
}

struct Io<'a> {
    me: Actor,
    links: &'a mut Vec<(LinkId, Socket)>,
    shared: &'a mut Shared,
    env: &'a mut Environment,
}

impl ControlThread {
    pub fn new(control: Control) -> Self {
        Self { control, mailbox: Vec::new(), links: Vec::new() }
    }

    pub fn turn(&mut self, shared: &mut Shared, env: &mut Environment) -> Result<(), Exit> {
        let (me, now) = (Actor::Control(shared.incarnation.node), shared.now(env));
        self.drain_mailbox(now);
        self.read_links(now, env);
        let turn = self.control.turn(now, &mut Io { me, links: &mut self.links, shared, env });
        shared.wake(me, turn.map_err(Exit::Fatal)?.ok_or(Exit::Stopped)?, env);
        Ok(())
    }

    fn drain_mailbox(&mut self, now: Now) {
        for envelope in self.mailbox.drain(..) {
            let input = match envelope {
                Envelope::ToControl(messages) => {
                    messages.into_iter().for_each(|message| self.control.receive(message, now));
                    continue;
                }
                Envelope::Connection(socket, _) => {
                    let link = LinkId::Accepted(socket.number());
                    self.links.push((link, socket));
                    Input::Accepted { link }
                }
                Envelope::Persisted(seq) => Input::Persisted { seq },
                Envelope::Shutdown => Input::Shutdown,
                Envelope::ToShard(_) | Envelope::Written(..) | Envelope::Moved(..) => {
                    unreachable!("the envelope is for a shard")
                }
            };
            self.control.handle(input, now);
        }
    }

    fn read_links(&mut self, now: Now, env: &mut Environment) {
        self.links.retain(|&(link, socket)| {
            while let Some(packet) = env.network.read(socket) {
                let input = match packet {
                    Packet::Connected => Input::Connected { link },
                    Packet::Frame(bytes) => Input::Received { link, bytes },
                    Packet::Refused | Packet::Closed | Packet::Reset => {
                        let refused = matches!(packet, Packet::Refused);
                        self.control.handle(Input::Closed { link, refused }, now);
                        env.network.abandon(socket);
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
        self.links.push((link, self.env.dial(self.me, endpoint.port)));
    }

    fn send(&mut self, link: LinkId, bytes: Bytes) {
        if let Some((_, socket)) = self.links.iter().find(|open| open.0 == link) {
            self.env.send(*socket, Packet::Frame(bytes));
        }
    }

    fn close(&mut self, link: LinkId) {
        let closed = self.links.extract_if(.., |open| open.0 == link);
        closed.for_each(|(_, socket)| self.env.close(socket));
    }

    fn persist(&mut self, seq: u64, write: RaftState) {
        self.shared.submit(self.me, DiskWork::Persist(seq, write), self.env);
    }
}

impl ControlIo for Io<'_> {
    fn post(&mut self, shard: usize, message: Message) {
        let to = Actor::Shard(self.shared.incarnation.node, shard);
        self.shared.post(self.me, to, Envelope::ToShard(vec![message]), self.env);
    }

    fn start_listening(&mut self) {
        self.shared.become_ready(self.env);
    }

    fn stop_listening(&mut self) {
        self.shared.is_listening = false;
    }
}
