//! Runs each link's surveys, one after another, on the first shard of the first active broker. After a
//! worker thread's [`Survey`], the controller changes the topics, the leaders say how far they have
//! copied, and the groups' coordinators commit the offsets up to there.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_controller::{LinkSync, Request, Response};
use penstock_core::link_messages::SurveyReport;
use penstock_core::metadata::{Link, LinkState};
use penstock_core::{ErrorCode, Millis, Offset, PartitionId};
use penstock_link::Source;

use super::reads_alike;
use super::survey::{Subject, Survey};
use crate::api::new_internal_topic;
use crate::context::{Context, Warning};
use crate::message::{
    ControlMessage, ControllerReplyTo, Pool, Recipient, ReplyTo, Rpc, RpcResponse, ShardResponse,
};
use crate::view::CoordinatorType;

/// The pause after a survey is four times as long as the survey, within these bounds.
const PAUSE_MS: std::ops::RangeInclusive<Millis> = 1000..=30_000;
const CONTROLLER_TIMEOUT_MS: Millis = 5000;
const TOPICS_PER_REQUEST: usize = 200;
const PARTITIONS_PER_WAVE: usize = 256;
const COMMITS_PER_WAVE: usize = 16;

#[derive(Default)]
pub(crate) struct Surveys {
    by_link: BTreeMap<Arc<str>, Surveyor>,
}

struct Surveyor {
    link: Arc<Link>,
    connection: Option<Box<dyn Source>>,
    /// The id of the survey in progress, which the responses carry, and when that survey began.
    id: u64,
    began_ms: Millis,
    /// When the next step is due, unless it waits for a response.
    due_ms: Option<Millis>,
    /// `None` while the worker thread has it.
    survey: Option<Survey>,
    asked: BTreeMap<u32, Asked>,
    last_part: u32,
    /// The high watermarks that this survey has learnt.
    copied: BTreeMap<PartitionId, Offset>,
}

enum Asked {
    /// A request to the controller, about these topics.
    Controller(Vec<String>),
    HighWatermark(PartitionId),
    Commit(String),
}

type Returned = (Option<Box<dyn Source>>, Survey);

impl Surveys {
    pub fn follow_view(&mut self, ctx: &Context) {
        let (image, sources) = (&ctx.view.image, &ctx.node.links);
        if ctx.out.shard != 0 {
            return;
        }
        sources.follow_image(image);
        let is_first = !image.links.is_empty()
            && ctx.view.status.broker_epoch.is_some()
            && image.first_active_broker() == Some(ctx.me());
        self.by_link.retain(|name, it| {
            is_first && image.links.get(name).is_some_and(|link| reads_alike(link, &it.link))
        });
        sources.surveys().retain(|name, _| self.by_link.contains_key(name));
        for (name, link) in
            image.links.iter().filter(|it| is_first && it.1.state == LinkState::Active)
        {
            self.by_link.entry(name.clone()).or_insert_with(|| Surveyor::new(link)).link =
                link.clone();
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.by_link.values().filter_map(|it| it.due_ms).min()
    }

    /// Sends what is due. Returns true if there was anything.
    #[inline]
    pub fn advance(&mut self, ctx: &mut Context) -> bool {
        let now_ms = ctx.now.steady_ms;
        let due = self.by_link.iter_mut().find(|it| it.1.due_ms.is_some_and(|due| due <= now_ms));
        due.map(|(name, surveyor)| surveyor.advance(name, ctx)).is_some()
    }

    pub fn handle_response(
        &mut self,
        reply_to: ReplyTo,
        response: ShardResponse,
        ctx: &mut Context,
    ) {
        let Some(surveyor) = self.by_link.values_mut().find(|it| it.id == reply_to.request) else {
            return;
        };
        match (surveyor.asked.remove(&reply_to.part), response) {
            (_, ShardResponse::Job(result)) => {
                let (connection, survey): Returned = *result.downcast().expect("it is a survey's");
                (surveyor.connection, surveyor.survey) = (connection, Some(survey));
            }
            (Some(asked), response) => surveyor.answered(asked, response, ctx),
            (None, _) => return,
        }
        // The requests go in waves, a millisecond apart, so that no turn has many.
        surveyor.due_ms = surveyor.asked.is_empty().then_some(ctx.now.steady_ms + 1);
    }
}

impl Surveyor {
    fn new(link: &Arc<Link>) -> Self {
        let (connection, survey, asked, copied) = Default::default();
        Self {
            link: link.clone(),
            connection,
            id: 0,
            began_ms: 0,
            due_ms: Some(0),
            survey,
            asked,
            last_part: 0,
            copied,
        }
    }

    fn advance(&mut self, name: &Arc<str>, ctx: &mut Context) {
        self.due_ms = None;
        let Some(mut survey) = self.survey.take() else { return self.begin(name, ctx) };
        self.ask_controller(name, &mut survey, ctx);
        if self.asked.is_empty() {
            self.ask_leaders(&mut survey, ctx);
        }
        if self.asked.is_empty() {
            self.ask_coordinators(&mut survey, ctx);
        }
        let now_ms = ctx.now.steady_ms;
        if !self.asked.is_empty() {
            return self.survey = Some(survey);
        }
        let report = Arc::new(SurveyReport { id: self.id, ..survey.report });
        let before = ctx.node.links.surveys().insert(name.clone(), (self.began_ms, report.clone()));
        let is_new =
            |line: &&String| before.as_ref().is_none_or(|it| !it.1.problems.contains(line));
        if let Some(problem) = report.problems.iter().find(is_new) {
            ctx.warn_throttled(
                Warning::Link,
                format_args!("link {name}: {}", problem.escape_debug()),
            );
        }
        self.due_ms =
            Some(now_ms + (4 * (now_ms - self.began_ms)).clamp(*PAUSE_MS.start(), *PAUSE_MS.end()));
    }

    fn begin(&mut self, name: &Arc<str>, ctx: &mut Context) {
        (self.id, self.began_ms) = (ctx.rng.u64(1..), ctx.now.steady_ms);
        self.copied.clear();
        let (name, link, mut connection) =
            (name.clone(), self.link.clone(), self.connection.take());
        let (image, node, wall_ms) = (ctx.view.image.clone(), ctx.node.clone(), ctx.now.wall_ms);
        ctx.offload(Pool::Link, ctx.out.reply_to(Recipient::LinkSurvey, self.id), move || {
            let subject = Subject { name: &name, link: &link, image: &image, node: &node, wall_ms };
            let outcome = node
                .links
                .with_connection(&mut connection, &link.source, |it| Survey::run(it, subject));
            let survey = outcome.unwrap_or_else(|cause| {
                let mut failed = Survey::default();
                failed.problem(None, cause);
                failed
            });
            Box::<Returned>::new((connection, survey))
        });
    }

    fn reply_to(&mut self, asked: Asked, ctx: &Context) -> ReplyTo {
        self.last_part = self.last_part.wrapping_add(1);
        self.asked.insert(self.last_part, asked);
        ReplyTo { part: self.last_part, ..ctx.out.reply_to(Recipient::LinkSurvey, self.id) }
    }

    fn tell_controller(&mut self, request: Request, topics: Vec<String>, ctx: &mut Context) {
        let reply_to = ControllerReplyTo::Client(self.reply_to(Asked::Controller(topics), ctx));
        ctx.out.tell_control(ControlMessage::Request {
            reply_to,
            request,
            timeout_ms: CONTROLLER_TIMEOUT_MS,
        });
    }

    fn ask_controller(&mut self, name: &str, survey: &mut Survey, ctx: &mut Context) {
        let topics =
            survey.topics.split_off(survey.topics.len().saturating_sub(TOPICS_PER_REQUEST));
        if !topics.is_empty() || survey.acls.is_some() || survey.brokers.is_some() {
            let names = topics.iter().map(|topic| topic.name.clone()).collect();
            let sync = LinkSync {
                link: name.into(),
                topics,
                acls: survey.acls.take(),
                brokers: survey.brokers.take(),
            };
            self.tell_controller(Request::SyncLink(Box::new(sync)), names, ctx);
        }
    }

    fn ask_leaders(&mut self, survey: &mut Survey, ctx: &mut Context) {
        for id in std::iter::from_fn(|| survey.partitions.pop_first()).take(PARTITIONS_PER_WAVE) {
            let reply_to = self.reply_to(Asked::HighWatermark(id), ctx);
            ctx.send_rpc(reply_to, id, Rpc::HighWatermark);
        }
    }

    fn ask_coordinators(&mut self, survey: &mut Survey, ctx: &mut Context) {
        for _ in 0..COMMITS_PER_WAVE {
            let Some((group, mut offsets)) = survey.commits.pop() else { return };
            let Some(partition) = CoordinatorType::Group.partition(&group, &ctx.view) else {
                survey.commits.clear();
                survey.fall_behind(None);
                let topics = new_internal_topic(CoordinatorType::Group, ctx).into_iter().collect();
                return self.tell_controller(
                    Request::CreateTopics { topics, validate_only: false },
                    Vec::new(),
                    ctx,
                );
            };
            offsets.retain_mut(|(id, offset, _)| {
                let copied =
                    self.copied.get(id).filter(|_| ctx.view.image.link_of(id.topic).is_some());
                copied.map(|copied| *offset = (*offset).min(*copied)).is_some()
            });
            let reply_to = self.reply_to(Asked::Commit(group.clone()), ctx);
            ctx.send_rpc(reply_to, partition, Rpc::CommitLinked(ctx.me(), group, offsets));
        }
    }

    fn answered(&mut self, asked: Asked, response: ShardResponse, ctx: &Context) {
        let survey = self.survey.as_mut().expect("a survey outlasts its requests");
        match (asked, response) {
            (Asked::Controller(topics), ShardResponse::Controller(reply)) => match *reply {
                Ok(Response::Each(outcomes)) => {
                    for (topic, outcome) in topics.iter().zip(outcomes) {
                        outcome.unwrap_or_else(|error| survey.problem(Some(topic), error.message));
                    }
                }
                Ok(Response::Created(ref created)) if let [Err(error)] = &created[..] => {
                    survey.problem(None, format!("the groups' offsets have nowhere to go: {error}"));
                }
                Ok(_) => {}
                Err(error) => survey.problem(None, error.message),
            },
            (Asked::HighWatermark(id), ShardResponse::Rpc(_, Ok(RpcResponse::HighWatermark(offset)))) => {
                self.copied.insert(id, offset);
            }
            (Asked::HighWatermark(id), _) => {
                let topic = ctx.view.image.topics.get(&id.topic);
                topic.into_iter().for_each(|topic| survey.fall_behind(Some(&topic.name)));
            }
            (Asked::Commit(group), ShardResponse::Rpc(_, Err(code))) => match code {
                ErrorCode::GroupSubscribedToTopic => survey.notice(format!(
                    "Group {group} has members here, so the topics that they read keep their own offsets."
                )),
                ErrorCode::GroupIdNotFound => {
                    survey.notice(format!("Group {group} is not copied, since a share group here has that name."));
                }
                code => survey.problem(None, format!("cannot commit the offsets of group {group}: {code:?}")),
            },
            _ => {}
        }
    }
}
