//! Routes each input to the part of the control plane that handles it.

use penstock_core::metadata::{self, Image};
use penstock_core::{ErrorCode, Now};

use super::clock::Time;
use super::links::{Event, Peer};
use super::wire::{Message, ToController, ToNode};
use super::{ControlPlane, levels};
use crate::controller::Process;
use crate::quorum::{self, Quorum};
use crate::{Input, LinkId, Output, Request, Response};

impl ControlPlane {
    pub fn handle(&mut self, input: Input, now: Now) {
        if self.finished {
            return;
        }
        self.deadline = Some(now.steady_ms);
        let time = self.clock.read(now);
        if let Err(reason) = self.take(input, time) {
            self.finish(Output::Fatal(reason));
        }
    }

    pub(super) fn quorum(&mut self) -> Option<&mut Quorum> {
        self.member.as_mut()?.quorum.as_mut()
    }

    fn take(&mut self, input: Input, time: Time) -> Result<(), String> {
        let now = time.awake_ms;
        match input {
            Input::Accepted { link } => self.links.accepted(link, now),
            Input::Connected { link } => self.links.connected(link, now),
            Input::Received { link, bytes } => {
                let event = self.links.received(link, bytes, now);
                return event.map_or(Ok(()), |event| self.on_event(link, event, time));
            }
            Input::Closed { link, refused } => {
                let event = self.links.closed(link, refused, now);
                return event.map_or(Ok(()), |event| self.on_event(link, event, time));
            }
            Input::Persisted { seq } => {
                self.quorum().into_iter().for_each(|it| it.persisted(seq, now))
            }
            Input::Request { id, request: Request::DescribeLevels, .. } => {
                let response = Ok(Response::Levels(levels::describe(&self.image, &self.links)));
                self.outputs.push_back(Output::Reply { id, response });
            }
            Input::Request { id, request, .. } if request.level() > self.image.level => {
                let response = Err(ErrorCode::UnsupportedVersion.because(format!(
                    "This needs feature level {}, and the cluster is at level {}. Upgrade every \
                     node, then run `penstock cluster upgrade`.",
                    request.level(),
                    self.image.level
                )));
                self.outputs.push_back(Output::Reply { id, response });
            }
            Input::Request { id, request, timeout_ms } => {
                self.requests.add(id, request, time.steady_ms.saturating_add(timeout_ms));
            }
            Input::LogEnds { id: index, ends } => {
                let known = ends.into_iter().filter_map(|(partition, end)| Some((partition, end?)));
                if let Some(route) = self.route {
                    let message = ToController::LogEnds { index, ends: known.collect() };
                    self.links.tell_controller(route.peer, message);
                }
            }
            Input::MayRegister => self.broker.iter_mut().for_each(|it| it.may_register = true),
            Input::ShardsHealthy(healthy) => {
                self.broker.iter_mut().for_each(|it| it.healthy = healthy)
            }
            Input::Shutdown => self.begin_shutdown(now),
        }
        Ok(())
    }

    fn on_event(&mut self, link: LinkId, event: Event, time: Time) -> Result<(), String> {
        match event {
            Event::HelloReceived => self.quorum().into_iter().for_each(Quorum::ping),
            Event::Message(from, sent) => self.dispatch(Peer::Link(link), from, *sent, time)?,
            Event::ControllerRefused(node) => {
                self.quorum().into_iter().for_each(|it| it.port_refused(node, time.awake_ms));
            }
            Event::BrokerRefused(broker) => {
                self.active.iter_mut().for_each(|it| it.broker_refused(&self.links, broker));
            }
        }
        Ok(())
    }

    pub(super) fn dispatch(
        &mut self,
        peer: Peer,
        from: Process,
        message: Message,
        time: Time,
    ) -> Result<(), String> {
        match message {
            Message::Raft(message) if message.from.node() == from.node => {
                if let Some(quorum) = self.quorum() {
                    quorum.receive(message, time.awake_ms);
                }
            }
            Message::ToController(message) => {
                let Some(member) = &mut self.member else { return Ok(()) };
                if let (Some(active), Some(quorum)) = (&mut self.active, &mut member.quorum)
                    && quorum.leading_term() == Some(active.term)
                {
                    active.receive((quorum, &mut self.links), (peer, from), message, time.awake_ms);
                }
            }
            // Accept instructions only from a controller that this node dialled.
            Message::ToNode(message) if !matches!(peer, Peer::Link(LinkId::Accepted(_))) => {
                return self.on_instruction(peer, message, time);
            }
            _ => {}
        }
        Ok(())
    }

    fn on_instruction(&mut self, peer: Peer, message: ToNode, time: Time) -> Result<(), String> {
        let current = self.route.is_some_and(|route| route.peer == peer);
        let following = current && self.member.is_none();
        match message {
            ToNode::Rejected(why) => {
                return Err(format!("the controller rejected this node: {why}"));
            }
            ToNode::Acknowledged { sent_at } => {
                self.broker.iter_mut().for_each(|broker| broker.acknowledged(sent_at, time));
            }
            ToNode::Committed(entries) if following => {
                for entry in entries {
                    if entry.index.checked_sub(1) == Some(self.followed.index) {
                        quorum::replay(&mut self.followed, &entry)?;
                    }
                }
            }
            ToNode::Snapshot(image) if following && image.index > self.followed.index => {
                self.followed = image;
            }
            ToNode::EncodedSnapshot(bytes) if following => {
                let image = metadata::decode::<Image>(&bytes)
                    .map_err(|why| format!("cannot load a metadata snapshot: {why}"))?;
                return self.on_instruction(peer, ToNode::Snapshot(image.into()), time);
            }
            ToNode::Committed(_) | ToNode::Snapshot(_) | ToNode::EncodedSnapshot(_) => {}
            ToNode::Reply { id, index, response } => self.requests.answered(id, index, response),
            // A deposed controller may name an index that the log never reaches.
            ToNode::QueryLogEnds { .. } if !current => {}
            // Keep the older query, or a lagging node could chase a rising index for ever.
            ToNode::QueryLogEnds { index, partitions } => {
                _ = self.query.get_or_insert((index, partitions))
            }
        }
        Ok(())
    }
}
