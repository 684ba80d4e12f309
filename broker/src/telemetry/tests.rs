use penstock_core::ErrorCode::*;
use penstock_core::metadata::Record;
use prost::Message;

use super::otlp::*;
use super::*;

const INTERVAL_MS: Millis = 30_000;

struct Fixture {
    telemetry: Telemetry,
    image: Image,
    config: NodeConfig,
    now_ms: Millis,
}

fn client(number: u128) -> ClientInstance {
    let id = Uuid(number.to_be_bytes());
    ClientInstance { id, client_id: "app".into(), ..ClientInstance::default() }
}

/// A push with one delta of 1 for each name.
fn payload(names: &[&str]) -> Vec<u8> {
    let metric = |name: &&str| {
        let point = NumberDataPoint { value: Some(Number::Int(1)), attributes: Vec::new() };
        let sum = Points {
            data_points: vec![point],
            aggregation_temporality: DELTA_TEMPORALITY,
            is_monotonic: true,
        };
        Metric { name: name.to_string(), data: Some(Data::Sum(sum)) }
    };
    let scope_metrics = vec![ScopeMetrics { metrics: names.iter().map(metric).collect() }];
    let resource_metrics = vec![ResourceMetrics { resource: None, scope_metrics }];
    MetricsData { resource_metrics }.encode_to_vec()
}

impl Fixture {
    fn new(max_series: &str) -> Self {
        let config = NodeConfig::from_pairs(&[("telemetry.max.series", max_series)]).unwrap();
        let (telemetry, image) = Default::default();
        let mut fixture = Self { telemetry, image, config, now_ms: 1 };
        fixture.set("apps", "a.", "client_id=app");
        fixture
    }

    fn set(&mut self, name: &str, metrics: &str, selector: &str) {
        let interval = INTERVAL_MS.to_string();
        let pairs = [("metrics", metrics), ("interval.ms", &interval), ("match", selector)];
        let settings = pairs.map(|(key, value)| (key.into(), value.into()));
        self.image.replay(&Record::ClientMetrics(name.into(), Arc::new(settings.into())));
        self.image.index += 1;
    }

    fn subscribe(&self, client: &ClientInstance) -> Result<i32, ErrorCode> {
        let requested = self.telemetry.subscribe(client, &self.image, self.now_ms)?;
        Ok(requested.subscription_id(client.id))
    }

    fn push(&self, client: &ClientInstance, id: i32, names: &[&str]) -> Result<(), ErrorCode> {
        let payload = &payload(names);
        let push =
            Push { subscription_id: id, is_terminating: false, compression_type: 0, payload };
        self.telemetry.push(client, &push, (&self.image, &self.config), self.now_ms)
    }

    fn values(&self) -> Vec<f64> {
        let clients = self.telemetry.report(&self.image, self.now_ms).clients;
        clients.iter().flat_map(|(_, pushed)| pushed.samples.values()).map(|it| it.value).collect()
    }
}

#[test]
fn a_client_pushes_once_an_interval_and_expires_after_three() {
    let (mut fixture, client) = (Fixture::new("10"), &client(7));
    let id = fixture.subscribe(client).unwrap();
    assert_eq!(fixture.push(client, id, &["a.x", "b.x"]), Ok(()));
    fixture.now_ms += INTERVAL_MS - 1;
    assert_eq!(fixture.push(client, id, &["a.x"]), Err(ThrottlingQuotaExceeded));
    assert_eq!(fixture.subscribe(client), Err(ThrottlingQuotaExceeded));
    fixture.now_ms += 1;
    assert_eq!(fixture.push(client, id, &["a.x"]), Ok(()));
    fixture.now_ms += 3 * INTERVAL_MS - 1;
    assert_eq!(fixture.values(), [2.0]);
    fixture.now_ms += 1;
    assert_eq!(fixture.values(), [0.0; 0]);
}

#[test]
fn only_a_change_that_concerns_a_client_makes_it_ask_again() {
    let (mut fixture, client) = (Fixture::new("10"), &client(7));
    let id = fixture.subscribe(client).unwrap();
    fixture.set("others", "b.", "client_id=other");
    assert_eq!(fixture.push(client, id, &["a.x"]), Ok(()));
    fixture.set("all", "b.", "");
    assert_eq!(fixture.push(client, id, &["a.x"]), Err(UnknownSubscriptionId));
    let id = fixture.subscribe(client).unwrap();
    assert_eq!(fixture.push(client, id, &["a.x", "b.x"]), Ok(()));
    assert_eq!(fixture.values(), [1.0; 2]);
}

#[test]
fn a_full_table_drops_new_series_and_keeps_those_that_it_has() {
    let mut fixture = Fixture::new("3");
    let [first, second] = [client(7), client(8)].map(|it| (fixture.subscribe(&it).unwrap(), it));
    for _ in 0..2 {
        for (id, client) in [&first, &second] {
            assert_eq!(fixture.push(client, *id, &["a.x", "a.y"]), Ok(()));
        }
        fixture.now_ms += INTERVAL_MS;
    }
    assert_eq!(fixture.values(), [2.0; 3]);
    assert_eq!(fixture.telemetry.report(&fixture.image, fixture.now_ms).dropped_series, 2);
}

#[test]
fn the_table_holds_a_bounded_number_of_clients_and_none_that_is_unsubscribed() {
    let fixture = Fixture::new("10");
    let size = || fixture.telemetry.table(&fixture.image, fixture.now_ms).clients.len();
    fixture.subscribe(&ClientInstance { client_id: "other".into(), ..client(7) }).unwrap();
    assert_eq!(size(), 0);
    (0..MAX_CLIENTS + 10).for_each(|it| _ = fixture.subscribe(&client(it as u128)).unwrap());
    assert_eq!(size(), MAX_CLIENTS);
}

#[test]
fn another_user_with_the_same_instance_id_is_another_client() {
    let (fixture, owner) = (Fixture::new("10"), &client(7));
    let id = fixture.subscribe(owner).unwrap();
    let other = &ClientInstance { principal: "User:other".into(), ..owner.clone() };
    assert_eq!(fixture.push(other, id, &["a.x"]), Ok(()));
    assert_eq!(fixture.push(owner, id, &["a.x"]), Ok(()));
    assert_eq!(fixture.values(), [1.0; 2]);
}

#[test]
fn a_metric_is_included_exactly_if_a_prefix_begins_its_name() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut word = |most| {
        String::from_iter((0..rng.usize(1..most)).filter_map(|_| rng.choice(['a', 'é', 'è'])))
    };
    for _ in 0..5000 {
        let requested = Requested { metrics: (0..4).map(|_| word(4)).collect(), interval_ms: 1 };
        let name = word(6);
        let expected = requested.metrics.iter().any(|prefix| name.starts_with(prefix));
        assert_eq!(requested.includes(&name), expected, "{requested:?} {name}");
    }
}
