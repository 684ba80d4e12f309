//! Rounds and formats measured figures.

/// Rows of cells, of which the first row is the headings.
pub type Table = Vec<Vec<String>>;

/// Formats a number with thousands separators.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// Formats a number to three significant figures, or as a whole number if that has more.
pub fn amount(value: f64) -> String {
    match value {
        99.95.. => count(value.round() as u64),
        9.995.. => format!("{value:.1}"),
        0.9995.. => format!("{value:.2}"),
        0.0 => "0".into(),
        _ => format!("{value:.3}"),
    }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Rounds to millionths, which is finer than anything measured and drops floating-point noise.
pub(crate) fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_three_figures() {
        let shown = [0.0, 0.0123, 0.9996, 9.996, 99.96, 1234567.8].map(amount);
        assert_eq!(shown, ["0", "0.012", "1.00", "10.0", "100", "1,234,568"]);
    }
}
