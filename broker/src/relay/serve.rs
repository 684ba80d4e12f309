//! Running an errand on the node that it was sent to.

use penstock_coordinator::{Request, Response, transactions};
use penstock_core::{ErrorCode, Millis, PartitionId};
use penstock_protocol::ConnectionId;

use super::{CALLER, Errand, Outcome, Relay, Returned, frames};
use crate::coordinators::{Kind, Question};
use crate::message::{Answer, Append, Ask, Caller, Content, Ticket};
use crate::shard::Env;

/// Of other nodes' errands, on one shard.
const MAX_SERVING: usize = 50_000;
/// How long a marker waits for the followers before its coordinator is told to try again.
const MARKER_PATIENCE_MS: Millis = 4000;

impl Relay {
    /// Takes another node's errand. An error is why its connection must close.
    pub fn serve(
        &mut self,
        connection: ConnectionId,
        frame: &[u8],
        env: &mut Env,
    ) -> Result<(), &'static str> {
        let (number, partition, errand) =
            frames::read_request(frame).ok_or("its errand is damaged, or from a later release")?;
        if self.serving >= MAX_SERVING {
            env.out.send(connection, frames::reply(number, Err(ErrorCode::BrokerNotAvailable)));
        } else {
            self.serving += 1;
            run(connection, number, partition, errand, env);
        }
        Ok(())
    }
}

pub(super) fn run(
    connection: ConnectionId,
    number: u64,
    partition: PartitionId,
    errand: Errand,
    env: &mut Env,
) {
    let caller = Caller { shard: env.out.shard, connection: ConnectionId(CALLER | connection.0) };
    let ticket = Ticket { caller, request: number, part: 0 };
    let topic = env.view.by_id.get(&partition.topic);
    let found = topic.and_then(|topic| {
        Some((topic.route(partition.index).ok()?, Kind::stored_in(&topic.topic.name)))
    });
    let refusal = |code: ErrorCode| Content::Answer(ticket, Answer::Found(Err(code)));
    let Some((route, kind)) = found else {
        return env.out.local.push_back(refusal(ErrorCode::NotLeaderOrFollower));
    };
    let ask = |question| Content::Coordinate(ticket, partition, Box::new(question), 0);
    let content = match (errand, kind) {
        (Errand::Verify(id, holder, written), Some(Kind::Transactions)) => {
            ask(Question::Transaction(id, transactions::Request::Verify(holder, written)))
        }
        (Errand::Mark(marker), Some(Kind::Groups)) => {
            ask(Question::Group(String::new(), Request::Mark(marker)))
        }
        (Errand::Mark(marker), None) if marker.producer.0 >= 0 => {
            let append = Append::replicated(
                marker.batch(env.now.wall_ms),
                env.now.steady_ms + MARKER_PATIENCE_MS,
            );
            Content::Ask(ticket, partition, Ask::Append(append))
        }
        (Errand::Repair(_, request), _) => Content::Ask(ticket, partition, Ask::Repair(request)),
        _ => return env.out.local.push_back(refusal(ErrorCode::InvalidRequest)),
    };
    env.out.post(route.shard, content);
}

pub(super) fn outcome(answer: Answer) -> Outcome {
    let serial = match answer {
        Answer::Repair(response) => return Ok(Returned::Repair(response)),
        Answer::Appended(appended) => appended.map(|_| 0).map_err(|error| error.code),
        Answer::Coordinated(reply) => match (*reply).map_err(|error| error.code)? {
            Response::Transaction(transactions::Response::Verified(serial)) => Ok(serial),
            _ => Ok(0),
        },
        Answer::Found(found) => found.map(|_| 0),
        Answer::Read(_) => unreachable!("an errand reads nothing"),
    };
    serial.map(Returned::Serial)
}
