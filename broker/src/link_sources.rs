//! What a node's threads share about cluster links: the way to their sources, their throttles and the
//! last surveys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use penstock_core::Millis;
use penstock_core::link_messages::SurveyReport;
use penstock_core::metadata::{Image, LinkSource};
use penstock_link::{Connector, Result, Source};

use crate::throttle::Throttle;

/// Each link's last survey, with the time when it began.
type LastSurveys = BTreeMap<Arc<str>, (Millis, Arc<SurveyReport>)>;

#[derive(Default)]
pub struct LinkSources {
    pub connector: Option<Box<dyn Connector>>,
    throttles: Mutex<BTreeMap<Arc<str>, Weak<LinkThrottle>>>,
    /// Empty, except on the broker that makes the surveys.
    surveys: Mutex<LastSurveys>,
    /// The connection of the last read for `link verify`, which the next read uses again.
    spare: Mutex<Option<(LinkSource, Box<dyn Source>)>>,
}

/// A node's part of a link's throttle.
#[derive(Default)]
pub(crate) struct LinkThrottle {
    pub bucket: Throttle,
    /// An image's index, and how many brokers lead the link's partitions in that image.
    leaders: Mutex<(u64, usize)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl LinkThrottle {
    /// This node's equal share of `rate`. Counting the leaders is work for a worker thread.
    pub fn share(&self, rate: u64, link: &str, image: &Image) -> u64 {
        let mut counted = lock(&self.leaders);
        if counted.0 < image.index {
            let partitions = image.linked_topics(link).flat_map(|topic| &topic.partitions);
            *counted =
                (image.index, BTreeSet::from_iter(partitions.filter_map(|it| it.leader)).len());
        }
        (rate / counted.1.max(1) as u64).max(1)
    }
}

impl LinkSources {
    /// Runs `work` on the connection, which is opened if there is none, and closed if `work` fails. Blocks.
    pub(crate) fn with_connection<T>(
        &self,
        connection: &mut Option<Box<dyn Source>>,
        source: &LinkSource,
        work: impl FnOnce(&mut dyn Source) -> Result<T>,
    ) -> Result<T> {
        let connector = self.connector.as_ref().ok_or("this node cannot reach other clusters")?;
        let mut open = connection.take().map_or_else(|| connector.connect(source), Ok)?;
        let outcome = work(&mut *open);
        *connection = outcome.is_ok().then_some(open);
        outcome
    }

    /// Like [`with_connection`](Self::with_connection), for a caller that keeps no connection.
    pub(crate) fn with_spare<T>(
        &self,
        source: &LinkSource,
        work: impl Fn(&mut dyn Source) -> Result<T>,
    ) -> Result<T> {
        let mut connection = lock(&self.spare).take_if(|it| it.0 == *source).map(|it| it.1);
        let was_open = connection.is_some();
        // The source may have closed a connection that was idle.
        let outcome = match self.with_connection(&mut connection, source, &work) {
            Err(_) if was_open => self.with_connection(&mut connection, source, &work),
            outcome => outcome,
        };
        *lock(&self.spare) = connection.map(|it| (source.clone(), it));
        outcome
    }

    pub(crate) fn throttle(&self, link: &Arc<str>) -> Arc<LinkThrottle> {
        let mut all = lock(&self.throttles);
        all.retain(|_, throttle| throttle.strong_count() > 0);
        let throttle = all.get(link).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(link.clone(), Arc::downgrade(&throttle));
        throttle
    }

    pub fn surveys(&self) -> MutexGuard<'_, LastSurveys> {
        lock(&self.surveys)
    }

    /// Closes a connection whose link has gone or changed.
    pub(crate) fn follow_image(&self, image: &Image) {
        lock(&self.spare).take_if(|spare| image.links.values().all(|link| link.source != spare.0));
    }
}

impl std::fmt::Debug for LinkSources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("LinkSources")
    }
}
