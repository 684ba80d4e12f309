//! Puts clients' changes in the audit log. A change is noted as its part of a request is sent, and is
//! recorded when that part is answered. If the client hangs up first, the outcome is unknown.

use std::sync::Arc;

use penstock_config::is_public_setting;
use penstock_controller::{
    ConfigChange, ConfigResource, NewTopic, Request, Response, TopicRef, VoterChange,
};
use penstock_core::access::{Acl, CLUSTER_NAME, Change};
use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, PartitionId};
use penstock_security::audit::{AuditLog, Event, Kind, Outcome};

use super::Call;
use crate::context::{Context, RequestContext};
use crate::message::{CoordinatorRequest, PartitionRequest, Rpc, ShardResponse};

/// A change as the log shows it.
pub(super) struct Described {
    /// The index of the result that gives the change's outcome.
    result: usize,
    action: &'static str,
    resource: String,
    detail: Option<String>,
}

fn described(
    result: usize,
    action: &'static str,
    resource: String,
    detail: impl Into<Option<String>>,
) -> Described {
    Described { result, action, resource, detail: detail.into() }
}

fn cluster() -> String {
    format!("Cluster:{CLUSTER_NAME}")
}

fn topic_of(id: PartitionId, image: &Image) -> String {
    match image.topics.get(&id.topic) {
        Some(topic) => format!("Topic:{}", topic.name),
        None => format!("TopicId:{}", id.topic),
    }
}

/// A setting with its value, unless the value may be a secret.
fn setting(key: &str, value: &str) -> String {
    format!("{key}={}", if is_public_setting(key) { value } else { "[hidden]" })
}

fn new_topic(result: usize, action: &'static str, topic: &NewTopic) -> Described {
    let NewTopic { name, partitions, replication_factor, assignments, overrides } = topic;
    let count = if assignments.is_empty() { *partitions } else { assignments.len() as i32 };
    let shape = [("partitions", count), ("replication factor", (*replication_factor).into())];
    let given =
        shape.into_iter().filter(|it| it.1 != -1).map(|(what, count)| format!("{what} {count}"));
    let detail = Vec::from_iter(given.chain(overrides.iter().map(|(key, it)| setting(key, it))));
    described(
        result,
        action,
        format!("Topic:{name}"),
        (!detail.is_empty()).then(|| detail.join(", ")),
    )
}

/// One line for each setting, so that no number of others can push one past the limit on a text.
fn config_edits((result, change): (usize, &ConfigChange)) -> impl Iterator<Item = Described> {
    let resource = match &change.resource {
        ConfigResource::Topic(name) => format!("Topic:{name}"),
        ConfigResource::Broker(id) => format!("Broker:{id}"),
        ConfigResource::Cluster => cluster(),
        ConfigResource::Group(id) => format!("Group:{id}"),
        ConfigResource::ClientMetrics(name) => format!("ClientMetrics:{name}"),
    };
    let edits = change.edits.iter().map(|(key, operation, value)| match value {
        Some(value) => format!("{operation:?} {}", setting(key, value)),
        None => format!("{operation:?} {key}"),
    });
    let reset =
        change.replace.then(|| "Delete every setting that is not set with this".to_string());
    reset
        .into_iter()
        .chain(edits)
        .map(move |edit| described(result, "AlterConfigs", resource.clone(), edit))
}

fn acl_change(result: usize, action: &'static str, acl: &Acl) -> Described {
    described(
        result,
        action,
        format!("{:?}:{}", acl.pattern.resource, acl.pattern.name),
        acl.to_string(),
    )
}

fn access_change(result: usize, change: &Change) -> Described {
    match change {
        Change::Credential(user, ..) => described(
            result,
            "AlterUserScramCredentials",
            format!("User:{user}"),
            change.to_string(),
        ),
        Change::AddAcl(acl) => acl_change(result, "CreateAcls", acl),
        Change::RemoveAcl(acl) => acl_change(result, "DeleteAcls", acl),
        Change::Quota(..) => described(result, "AlterClientQuotas", cluster(), change.to_string()),
    }
}

fn each<T>(items: &[T], describe: impl Fn(usize, &T) -> Described) -> Vec<Described> {
    items.iter().enumerate().map(|(result, item)| describe(result, item)).collect()
}

/// Every request is listed, so that a new one cannot be left out by oversight.
pub(super) fn of_controller(request: &Request, image: &Image) -> Vec<Described> {
    let of_cluster = |action, detail: String| vec![described(0, action, cluster(), detail)];
    match request {
        Request::CreateTopics { validate_only: true, .. }
        | Request::CreatePartitions { validate_only: true, .. }
        | Request::AlterConfigs { validate_only: true, .. }
        | Request::RaiseLevel { validate_only: true, .. }
        | Request::SetTransactionVersion { validate_only: true, .. }
        | Request::AllocateProducerIds
        | Request::AlterPartition { .. }
        | Request::ReplicaFailed { .. }
        | Request::ReplicaUnwritable { .. }
        | Request::ReplicaDamaged { .. }
        | Request::RaiseLeaderEpochs(_)
        | Request::CommitRemoteLogs(_)
        | Request::SyncLink(_)
        | Request::CommitLinkedLogs(_)
        | Request::DescribeQuorum
        | Request::DescribeLevels => Vec::new(),
        Request::CreateTopics { topics, .. } => {
            each(topics, |at, it| new_topic(at, "CreateTopics", it))
        }
        Request::AdoptTopic { topic, .. } => vec![new_topic(0, "AdoptTopic", topic)],
        Request::RestoreTopic(topic, _) => vec![new_topic(0, "RestoreTopic", topic)],
        Request::DeleteTopics(topics) => each(topics, |at, topic| {
            let resource = match topic {
                TopicRef::Name(name) => format!("Topic:{name}"),
                TopicRef::Id(id) => topic_of(PartitionId { topic: *id, index: 0 }, image),
            };
            described(at, "DeleteTopics", resource, None)
        }),
        Request::CreatePartitions { topics, .. } => each(topics, |at, it| {
            described(
                at,
                "CreatePartitions",
                format!("Topic:{}", it.topic),
                format!("partitions {}", it.total),
            )
        }),
        Request::AlterConfigs { changes, .. } => {
            changes.iter().enumerate().flat_map(config_edits).collect()
        }
        Request::AlterReassignments { reassignments, .. }
        | Request::AlterThrottledReassignments { reassignments, .. } => {
            each(reassignments, |at, it| {
                let target =
                    it.target.as_ref().map_or("cancelled".into(), |nodes| format!("to {nodes:?}"));
                let detail = format!("partition {} {target}", it.partition.index);
                described(
                    at,
                    "AlterPartitionReassignments",
                    format!("Topic:{}", it.partition.topic),
                    detail,
                )
            })
        }
        Request::ElectLeaders { election, partitions: None } => {
            of_cluster("ElectLeaders", format!("{election:?}, of all partitions"))
        }
        Request::ElectLeaders { election, partitions: Some(partitions) } => {
            each(partitions, |at, it| {
                described(
                    at,
                    "ElectLeaders",
                    format!("Topic:{}", it.topic),
                    format!("{election:?}, of partition {}", it.index),
                )
            })
        }
        Request::UnregisterBroker(id) => {
            vec![described(0, "UnregisterBroker", format!("Broker:{id}"), None)]
        }
        Request::AlterAccess(sets) => {
            let numbered = sets.iter().enumerate();
            numbered.flat_map(|(at, set)| set.iter().map(move |it| access_change(at, it))).collect()
        }
        Request::DeleteAcls(filters) => {
            each(filters, |at, it| described(at, "DeleteAcls", cluster(), format!("{it:?}")))
        }
        Request::AlterLink(change) => {
            vec![described(
                0,
                "AlterLink",
                format!("Link:{}", change.name),
                format!("{:?}", change.action),
            )]
        }
        Request::RaiseLevel { level, .. } => of_cluster("UpdateFeatures", format!("level {level}")),
        Request::SetTransactionVersion { version, .. } => {
            of_cluster("UpdateFeatures", format!("transaction.version {version}"))
        }
        Request::ChangeVoters(VoterChange::Add(id, address)) => {
            of_cluster("AddRaftVoter", format!("voter {id} at {address}"))
        }
        Request::ChangeVoters(VoterChange::Remove(id)) => {
            of_cluster("RemoveRaftVoter", format!("voter {id}"))
        }
    }
}

pub(super) fn of_partition(
    id: PartitionId,
    request: &PartitionRequest,
    ctx: &Context,
) -> Vec<Described> {
    let (action, change) = match request {
        PartitionRequest::DeleteRecords { offset: Some(offset), .. } => {
            ("DeleteRecords", format!("before offset {offset}"))
        }
        PartitionRequest::DeleteRecords { .. } => {
            ("DeleteRecords", "before the high watermark".into())
        }
        PartitionRequest::AlterLogDir(wanted) => (
            "AlterReplicaLogDirs",
            format!("to {}", ctx.node.config.log_dirs[wanted.log_dir].display()),
        ),
        _ => return Vec::new(),
    };
    vec![described(
        0,
        action,
        topic_of(id, &ctx.view.image),
        format!("partition {} {change}", id.index),
    )]
}

pub(super) fn of_coordinator(request: &CoordinatorRequest) -> Vec<Described> {
    use penstock_coordinator::Request::{Delete, DeleteOffsets, Share};
    use penstock_coordinator::share;
    let (group, action, detail) = match request {
        CoordinatorRequest::Group(group, Delete) => (group, "DeleteGroups", None),
        CoordinatorRequest::Group(group, DeleteOffsets(all)) => {
            (group, "OffsetDelete", Some(format!("partitions {}", all.len())))
        }
        CoordinatorRequest::Group(group, Share(share::Request::AlterOffsets(all))) => {
            (group, "AlterShareGroupOffsets", Some(format!("partitions {}", all.len())))
        }
        CoordinatorRequest::Group(group, Share(share::Request::DeleteOffsets(all))) => {
            (group, "DeleteShareGroupOffsets", Some(format!("topics {}", all.len())))
        }
        _ => return Vec::new(),
    };
    vec![described(0, action, format!("Group:{group}"), detail)]
}

pub(super) fn of_rpc(id: PartitionId, rpc: &Rpc, image: &Image) -> Vec<Described> {
    let (Rpc::WriteMarker(marker) | Rpc::WriteBumpingMarker(marker)) = rpc else {
        return Vec::new();
    };
    let detail = format!("abort of producer {} in partition {}", marker.producer, id.index);
    vec![described(0, "WriteTxnMarkers", topic_of(id, image), detail)]
}

fn event(change: Described, client: &RequestContext) -> Event {
    let Described { action, resource, detail, .. } = change;
    let (principal, address) = (Some(client.principal.to_string()), client.address);
    let (kind, outcome, action) = (Kind::Change, Outcome::Unknown, action.into());
    Event { kind, outcome, principal, address, action, resource, detail, error: None }
}

/// An export of credentials changes nothing, and is kept with the changes for being as grave.
pub(super) fn record_export(call: &Call) {
    let export = || event(described(0, "ExportCredentials", cluster(), None), &call.client);
    call.ctx.node.audit(|| Event { outcome: Outcome::Success, ..export() });
}

/// The changes of one part of a request. They are recorded when this value is dropped.
pub(super) struct PendingChanges {
    log: Arc<AuditLog>,
    events: Vec<(usize, Event)>,
}

impl PendingChanges {
    pub fn new(
        log: &Arc<AuditLog>,
        changes: Vec<Described>,
        client: &RequestContext,
    ) -> Option<Self> {
        let events = Vec::from_iter(changes.into_iter().map(|it| (it.result, event(it, client))));
        (!events.is_empty()).then(|| Self { log: log.clone(), events })
    }

    pub fn conclude(mut self, response: &ShardResponse) {
        if let ShardResponse::Controller(reply) = response
            && let Ok(Response::DeletedAcls(deleted)) = &**reply
        {
            // The ACLs that were deleted take the place of the filters that matched them.
            let model = self.events[0].1.clone();
            let lines = deleted.iter().flatten().map(|acl| {
                let Described { resource, detail, .. } = acl_change(0, "", acl);
                (0, Event { resource, detail, ..model.clone() })
            });
            self.events = lines.collect();
        }
        for (result, event) in &mut self.events {
            let error = error_of(response, *result);
            event.error = error.map(|code| format!("{code:?}"));
            event.outcome = match error {
                None => Outcome::Success,
                Some(ErrorCode::RequestTimedOut | ErrorCode::NetworkException) => Outcome::Unknown,
                Some(_) => Outcome::Failure,
            };
        }
    }
}

impl Drop for PendingChanges {
    fn drop(&mut self) {
        self.events.drain(..).for_each(|(_, event)| self.log.record(event));
    }
}

/// Only the code is recorded, since an error's message may quote a value that was hidden.
fn error_of(response: &ShardResponse, result: usize) -> Option<ErrorCode> {
    let error = match response {
        ShardResponse::Controller(reply) => match &**reply {
            Ok(Response::Each(all)) => all.get(result)?.as_ref().err(),
            Ok(Response::Created(all)) => all.get(result)?.as_ref().err(),
            Ok(Response::Deleted(all)) => all.get(result)?.as_ref().err(),
            Ok(Response::Elected(all)) => all.get(result)?.1.as_ref().err(),
            whole => whole.as_ref().err(),
        },
        ShardResponse::Coordinator(reply) => reply.as_ref().as_ref().err(),
        ShardResponse::Query(outcome) => return outcome.as_ref().err().copied(),
        ShardResponse::Rpc(_, outcome) => return outcome.as_ref().err().copied(),
        _ => None,
    };
    error.map(|error| error.code)
}
