//! A client that sends the requests of monitoring and admin tools to any broker, during the faults.
//! Whatever state a node is in, it must give a response that decodes, and nothing else may break.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use penstock_core::{Millis, Offset};

use super::connection::{Connection, Reply};
use super::coordinators::Key;
use super::{NetworkClient, Role, topic_name};
use crate::check::CheckResult;
use crate::environment::Environment;
use crate::plan::pick;

/// Numbers of Kafka's protocol.
const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const SCRAM_SHA_256: i8 = 1;

#[derive(Default)]
pub struct Inspector {
    /// Decodes the response to the request in flight.
    decode: Option<fn(Reply)>,
    next_at: Millis,
}

/// Where the next request goes.
struct Target<'a> {
    connection: &'a mut Connection,
    node: usize,
    env: &'a mut Environment,
}

impl Target<'_> {
    fn send<R: Request>(&mut self, request: R, version: i16) -> fn(Reply) {
        self.connection.send(self.node, &request, version, self.env);
        |reply| drop(reply.decode::<R>())
    }

    fn ask_about_cluster(&mut self) -> fn(Reply) {
        match self.env.rng.u8(..8) {
            0 => self.send(
                ApiVersionsRequest::default()
                    .with_client_software_name("simulator".into())
                    .with_client_software_version("1".into()),
                3,
            ),
            1 => self.send(
                MetadataRequest::default()
                    .with_topics(None)
                    .with_include_topic_authorized_operations(true),
                12,
            ),
            2 => self.send(
                DescribeClusterRequest::default().with_include_cluster_authorized_operations(true),
                1,
            ),
            3 => {
                let topic = describe_quorum_request::TopicData::default()
                    .with_topic_name(StrBytes::from(penstock_core::protocol::METADATA_TOPIC).into())
                    .with_partitions(vec![Default::default()]);
                self.send(DescribeQuorumRequest::default().with_topics(vec![topic]), 2)
            }
            4 => self.send(DescribeLogDirsRequest::default().with_topics(None), 4),
            5 => self.send(ListPartitionReassignmentsRequest::default().with_topics(None), 0),
            6 => self.send(
                DescribeTopicPartitionsRequest::default().with_response_partition_limit(2),
                0,
            ),
            _ => self.send(UnregisterBrokerRequest::default().with_broker_id(99.into()), 0),
        }
    }

    fn ask_about_settings(&mut self) -> fn(Reply) {
        let resources =
            [(TOPIC_RESOURCE, topic_name().0), (BROKER_RESOURCE, self.node.to_string().into())];
        let (kind, name) = resources[self.env.rng.usize(..2)].clone();
        if self.env.rng.bool() {
            let resource = describe_configs_request::DescribeConfigsResource::default()
                .with_resource_type(kind)
                .with_resource_name(name)
                .with_configuration_keys(Some(vec!["min.insync.replicas".into()]));
            let request = DescribeConfigsRequest::default().with_include_synonyms(true);
            return self.send(request.with_resources(vec![resource]), 4);
        }
        let resource = alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name);
        self.send(
            AlterConfigsRequest::default().with_validate_only(true).with_resources(vec![resource]),
            2,
        )
    }

    fn ask_about_offsets(&mut self) -> fn(Reply) {
        let index = self.env.rng.usize(..self.env.plan.partitions);
        let state = self.env.checks.partition(index).expect("the topic exists");
        let (index, epoch) = (index as i32, state.leader_epoch.0);
        self.node = state.leader.map_or(self.node, |leader| leader.0 as usize);
        match self.env.rng.u8(..6) {
            0 => {
                let partition =
                    offset_for_leader_epoch_request::OffsetForLeaderPartition::default()
                        .with_partition(index)
                        .with_leader_epoch(self.env.rng.i32(0..=epoch));
                let topic = offset_for_leader_epoch_request::OffsetForLeaderTopic::default()
                    .with_topic(topic_name());
                self.send(
                    OffsetForLeaderEpochRequest::default()
                        .with_topics(vec![topic.with_partitions(vec![partition])]),
                    4,
                )
            }
            1 => {
                let topic =
                    describe_producers_request::TopicRequest::default().with_name(topic_name());
                self.send(
                    DescribeProducersRequest::default()
                        .with_topics(vec![topic.with_partition_indexes(vec![index])]),
                    0,
                )
            }
            _ => {
                let (recent, greatest) = (self.env.wall_ms() - self.env.rng.i64(0..3000), -3);
                let partition = list_offsets_request::ListOffsetsPartition::default()
                    .with_partition_index(index)
                    .with_timestamp(pick(&mut self.env.rng, &[recent, recent, greatest]));
                let topic =
                    list_offsets_request::ListOffsetsTopic::default().with_name(topic_name());
                let request = ListOffsetsRequest::default().with_replica_id((-1).into());
                self.send(request.with_topics(vec![topic.with_partitions(vec![partition])]), 7)
            }
        }
    }

    fn ask_about_coordinators(&mut self) -> fn(Reply) {
        let (group, unused) = (Key::Group(pick(&mut self.env.rng, &[0, 10])), Key::Group(99));
        match self.env.rng.u8(..8) {
            0 => self.send(ListGroupsRequest::default(), 5),
            1 => self.send(DescribeGroupsRequest::default().with_groups(vec![group.name()]), 5),
            2 => self.send(
                ConsumerGroupDescribeRequest::default().with_group_ids(vec![group.name()]),
                0,
            ),
            3 => {
                self.send(DeleteGroupsRequest::default().with_groups_names(vec![unused.name()]), 2)
            }
            4 => {
                let topic = offset_delete_request::OffsetDeleteRequestTopic::default()
                    .with_name(topic_name())
                    .with_partitions(vec![Default::default()]);
                self.send(
                    OffsetDeleteRequest::default()
                        .with_group_id(unused.name())
                        .with_topics(vec![topic]),
                    0,
                )
            }
            5 => {
                let group = offset_fetch_request::OffsetFetchRequestGroup::default()
                    .with_group_id(group.name());
                self.send(
                    OffsetFetchRequest::default().with_groups(vec![group.with_topics(None)]),
                    8,
                )
            }
            6 => self.send(ListTransactionsRequest::default(), 1),
            _ => {
                let topic = write_txn_markers_request::WritableTxnMarkerTopic::default()
                    .with_name(StrBytes::from("absent").into())
                    .with_partition_indexes(vec![0]);
                let marker = write_txn_markers_request::WritableTxnMarker::default()
                    .with_topics(vec![topic]);
                self.send(WriteTxnMarkersRequest::default().with_markers(vec![marker]), 1)
            }
        }
    }

    fn ask_about_access(&mut self) -> fn(Reply) {
        match self.env.rng.u8(..7) {
            0 => self.send(DescribeAclsRequest::default(), 3),
            1 => {
                self.send(CreateAclsRequest::default().with_creations(vec![Default::default()]), 3)
            }
            2 => self.send(DeleteAclsRequest::default().with_filters(vec![Default::default()]), 3),
            3 => self.send(DescribeClientQuotasRequest::default(), 1),
            4 => {
                // The quota is far above what the clients send.
                let entity = alter_client_quotas_request::EntityData::default()
                    .with_entity_type("client-id".into())
                    .with_entity_name(None);
                let key = pick(&mut self.env.rng, &["producer_byte_rate", "consumer_byte_rate"]);
                let change = alter_client_quotas_request::OpData::default()
                    .with_key(key.into())
                    .with_value(200_000.0);
                let entry =
                    alter_client_quotas_request::EntryData::default().with_entity(vec![entity]);
                self.send(
                    AlterClientQuotasRequest::default()
                        .with_entries(vec![entry.with_ops(vec![change])]),
                    1,
                )
            }
            5 => self.send(DescribeUserScramCredentialsRequest::default().with_users(None), 0),
            _ => {
                let user =
                    alter_user_scram_credentials_request::ScramCredentialUpsertion::default()
                        .with_name("inspector".into())
                        .with_mechanism(SCRAM_SHA_256)
                        .with_iterations(4096)
                        .with_salt(vec![1; 16].into())
                        .with_salted_password(vec![2; 32].into());
                self.send(
                    AlterUserScramCredentialsRequest::default().with_upsertions(vec![user]),
                    0,
                )
            }
        }
    }
}

impl Role for Inspector {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || env.faults_are_over() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at || env.checks.partition(0).is_none() {
            return self.next_at.max(env.clock.now + 10);
        }
        let mut target =
            Target { connection: &mut network.connection, node: env.any_broker(), env };
        self.decode = Some(match target.env.rng.u8(..8) {
            0..2 => target.ask_about_cluster(),
            2 => target.ask_about_settings(),
            3..6 => target.ask_about_offsets(),
            6 => target.ask_about_coordinators(),
            _ => target.ask_about_access(),
        });
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.decode.take().expect("a response has a request")(reply);
        self.next_at = env.clock.now + env.rng.u64(..100);
        env.totals.add("inspections answered", 1);
        Ok(())
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        None
    }
}
