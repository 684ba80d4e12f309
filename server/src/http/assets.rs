//! The console's files, which are built into the binary.

const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

macro_rules! asset {
    ($file:literal, $kind:expr) => {
        (concat!("/", $file), $kind, include_str!(concat!("../../console/", $file)))
    };
}

/// Each file of the console: its path, its type and its contents.
pub(super) const ASSETS: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../console/index.html")),
    asset!("address.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("console.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("frame.js", SCRIPT),
    asset!("icon.svg", "image/svg+xml"),
    asset!("poll.js", SCRIPT),
    asset!("reading.js", SCRIPT),
    asset!("text.js", SCRIPT),
    asset!("theme.js", SCRIPT),
    asset!("pages/cache.js", SCRIPT),
    asset!("pages/group.js", SCRIPT),
    asset!("pages/groups.js", SCRIPT),
    asset!("pages/links.js", SCRIPT),
    asset!("pages/login.js", SCRIPT),
    asset!("pages/overview.js", SCRIPT),
    asset!("pages/record.js", SCRIPT),
    asset!("pages/records.js", SCRIPT),
    asset!("pages/topic.js", SCRIPT),
    asset!("pages/topics.js", SCRIPT),
    asset!("parts/blocks.js", SCRIPT),
    asset!("parts/brokers.js", SCRIPT),
    asset!("parts/chart.js", SCRIPT),
    asset!("parts/traffic.js", SCRIPT),
    asset!("parts/health.js", SCRIPT),
    asset!("parts/picker.js", SCRIPT),
    asset!("parts/record.js", SCRIPT),
    asset!("parts/stages.js", SCRIPT),
    asset!("parts/strip.js", SCRIPT),
    asset!("parts/table.js", SCRIPT),
    asset!("styles/figures.css", STYLE),
    asset!("styles/layout.css", STYLE),
    asset!("styles/parts.css", STYLE),
    asset!("styles/records.css", STYLE),
    asset!("styles/theme.css", STYLE),
];
