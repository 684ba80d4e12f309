//! Prometheus's text format, version 0.0.4.

use std::fmt::{Display, Write};

use penstock_broker::metrics::Histogram;

#[derive(Default)]
pub(super) struct Exposition {
    pub text: String,
    /// The families declared so far. A sample belongs to the last family.
    pub families: Vec<Family>,
}

pub(super) struct Family {
    pub name: &'static str,
    pub kind: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

impl Exposition {
    /// Declares a counter if the name ends in `_total`, and otherwise a gauge.
    pub fn family(
        &mut self,
        name: &'static str,
        labels: &'static [&str],
        help: &'static str,
    ) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.declare(Family { name, kind, labels, help })
    }

    pub fn histograms(&mut self, name: &'static str, labels: &'static [&str], help: &'static str) {
        self.declare(Family { name, kind: "histogram", labels, help });
    }

    fn declare(&mut self, family: Family) -> &mut Self {
        let Family { name, kind, help, .. } = family;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self.families.push(family);
        self
    }

    /// Declares a family without labels, with one sample if the value is known.
    pub fn single(&mut self, name: &'static str, help: &'static str, value: Option<impl Display>) {
        self.family(name, &[], help);
        value.into_iter().for_each(|value| self.sample(&[], value));
    }

    pub fn sample(&mut self, labels: &[&str], value: impl Display) {
        self.line("", labels, None, value);
    }

    pub fn histogram(&mut self, labels: &[&str], histogram: &Histogram) {
        let mut below = 0;
        for (bound_us, count) in histogram.buckets() {
            below += count;
            let bound = bound_us.map_or("+Inf".into(), |us| (us as f64 / 1e6).to_string());
            self.line("_bucket", labels, Some(&bound), below);
        }
        self.line("_sum", labels, None, histogram.sum_us as f64 / 1e6);
        self.line("_count", labels, None, below);
    }

    fn line(&mut self, suffix: &str, values: &[&str], bound: Option<&str>, value: impl Display) {
        let family = self.families.last().expect("a sample follows its family");
        let labels = family.labels.iter().copied().zip(values.iter().copied());
        let labels = labels.chain(bound.map(|bound| ("le", bound))).map(|(name, value)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        });
        let labels = labels.collect::<Vec<_>>().join(",");
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        let _ = writeln!(self.text, "{}{suffix}{open}{labels}{close} {value}", family.name);
    }
}
