//! A chart's axes, and their ticks at round values.

use crate::figures::rounded;

/// The most steps between an axis's ticks, which is what a phone's screen has room for.
const MAX_STEPS: f64 = 6.0;
/// The least value on a logarithmic axis. In milliseconds it is the least latency that is measured.
const LEAST_LOGARITHMIC: f64 = 0.001;

#[derive(Clone)]
pub struct Axis {
    /// What the axis measures, with its unit.
    pub(super) label: String,
    is_logarithmic: bool,
    /// The caller's own ticks. Without any, round values are chosen.
    ticks: Vec<(f64, String)>,
}

/// An axis that is fitted to a chart's values.
pub(super) struct Scale {
    is_logarithmic: bool,
    start: f64,
    end: f64,
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// An axis from zero.
    pub fn linear(label: &str) -> Self {
        Self { label: label.into(), is_logarithmic: false, ticks: Vec::new() }
    }

    pub fn logarithmic(label: &str) -> Self {
        Self { is_logarithmic: true, ..Self::linear(label) }
    }

    /// Replaces the round ticks with these values and their texts, in ascending order.
    pub fn with_ticks(self, ticks: impl IntoIterator<Item = (f64, String)>) -> Self {
        Self { ticks: ticks.into_iter().collect(), ..self }
    }

    pub(super) fn fit(&self, values: impl Iterator<Item = f64>) -> Scale {
        let floor = if self.is_logarithmic { LEAST_LOGARITHMIC } else { 0.0 };
        let values = values.chain(self.ticks.iter().map(|tick| tick.0)).map(|it| it.max(floor));
        let (least, most) = values.fold((f64::MAX, floor), |(a, b), it| (a.min(it), b.max(it)));
        let (is_logarithmic, least) = (self.is_logarithmic, least.min(most));
        if !self.ticks.is_empty() {
            let start = if is_logarithmic { least } else { 0.0 };
            return Scale { is_logarithmic, start, end: most, ticks: self.ticks.clone() };
        }
        let ticks =
            if is_logarithmic { logarithmic_ticks(least, most) } else { linear_ticks(most) };
        let (start, end) = (ticks[0], ticks[ticks.len() - 1]);
        let ticks = ticks.into_iter().map(|tick| (tick, abbreviated(tick))).collect();
        Scale { is_logarithmic, start, end, ticks }
    }
}

impl Scale {
    /// Where a value lies along the axis, in percent.
    pub fn percent(&self, value: f64) -> f64 {
        let place = |it: f64| if self.is_logarithmic { it.max(self.start).ln() } else { it };
        let share = (place(value) - place(self.start)) / (place(self.end) - place(self.start));
        if share.is_nan() { 50.0 } else { 100.0 * share.clamp(0.0, 1.0) }
    }
}

/// Round steps from zero, up to the first that reaches `most`.
fn linear_ticks(most: f64) -> Vec<f64> {
    let most = if most.is_normal() { most } else { 1.0 };
    let decade = 10f64.powf((most / MAX_STEPS).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * decade);
    let step = steps.find(|step| most / step <= MAX_STEPS).unwrap_or(10.0 * decade);
    (0..=(most / step - 1e-9).ceil() as u32).map(|index| f64::from(index) * step).collect()
}

/// Round values that enclose `least` and `most`.
fn logarithmic_ticks(least: f64, most: f64) -> Vec<f64> {
    let factors: &[f64] = if most / least < 50.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    let round = (-3..=15).flat_map(|power| factors.iter().map(move |it| it * 10f64.powi(power)));
    let round: Vec<_> = round.collect();
    let first = round.iter().rposition(|it| *it <= least).unwrap_or(0).min(round.len() - 2);
    let last = round.iter().position(|it| *it >= most).unwrap_or(round.len() - 1).max(first + 1);
    round[first..=last].into()
}

fn abbreviated(value: f64) -> String {
    let (unit, suffix) = match value {
        1e9.. => (1e9, "G"),
        1e6.. => (1e6, "M"),
        1e3.. => (1e3, "k"),
        _ => (1.0, ""),
    };
    format!("{}{suffix}", rounded(value / unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(axis: Axis, values: &[f64]) -> String {
        let ticks = axis.fit(values.iter().copied()).ticks.into_iter().map(|tick| tick.1);
        ticks.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_enclose_the_values() {
        assert_eq!(ticks(Axis::linear(""), &[5e4, 2.1e5]), "0 50k 100k 150k 200k 250k");
        assert_eq!(ticks(Axis::linear(""), &[0.3]), "0 0.05 0.1 0.15 0.2 0.25 0.3");
        assert_eq!(ticks(Axis::linear(""), &[]), "0 0.2 0.4 0.6 0.8 1");
        assert_eq!(ticks(Axis::logarithmic(""), &[0.7, 4.0]), "0.5 1 2 5");
        assert_eq!(ticks(Axis::logarithmic(""), &[0.0, 1500.0]), "0.001 0.01 0.1 1 10 100 1k 10k");
    }

    #[test]
    fn a_value_lies_between_the_ends_of_its_axis() {
        let scale = Axis::logarithmic("").fit([1.0, 100.0].into_iter());
        assert_eq!([0.0, 10.0, 1e9].map(|it| scale.percent(it).round()), [0.0, 50.0, 100.0]);
        let single = Axis::logarithmic("").with_ticks([(4.0, "4".into())]).fit([4.0].into_iter());
        assert_eq!(single.percent(4.0), 50.0);
    }
}
