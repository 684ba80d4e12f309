//! Removes deleted topics from the bucket. No replica of such a topic is left to do that, so one shard
//! of one broker does it for the cluster.

use penstock_remote::{RemoteError, Result};

use super::{Context, Warning};
use crate::message::{JobResult, Pool};

impl Context {
    #[cold]
    pub fn sweep_deleted_topics(&mut self) {
        let image = &self.view.image;
        if self.node.remote.is_none()
            || self.out.shard != 0
            || image.first_active_broker() != Some(self.me())
            || self.is_sweeping_topics
        {
            return;
        }
        self.is_sweeping_topics = true;
        let (node, deleted) = (self.node.clone(), image.deleted_topics.clone());
        self.run_apart(Pool::Upload, move || {
            let remote = node.remote.as_ref().ok_or(RemoteError::NoBucket);
            JobResult::TopicsSwept(
                remote.and_then(|it| it.sweep_topics(|id| deleted.contains_id(id))),
            )
        });
    }

    pub fn topics_swept(&mut self, outcome: Result<()>) {
        self.is_sweeping_topics = false;
        if let Err(error) = outcome {
            self.counts.events.remote_errors += 1;
            self.warn_throttled(
                Warning::Remote,
                format_args!("cannot look for deleted topics: {error}"),
            );
        }
    }
}
