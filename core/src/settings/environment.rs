//! Maps `KAFKA_*` variables to settings, as Kafka's container images do.

/// The setting that a variable stands for, if it stands for one.
pub(super) fn setting_key(variable: &str, value: &str) -> Option<String> {
    let name = variable.strip_prefix("KAFKA_")?;
    if is_for_the_launcher(name) || is_from_kubernetes(variable, value) {
        return None;
    }
    Some(name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
}

fn is_for_the_launcher(name: &str) -> bool {
    ["", "OPTS", "HOME", "VERSION", "DEBUG"].contains(&name)
        || name.ends_with("_OPTS")
        || ["LOG4J", "TOOLS_LOG4J", "JMX_", "JVM_"].iter().any(|start| name.starts_with(start))
}

/// A pod gets these for every service whose name starts with `kafka`.
fn is_from_kubernetes(variable: &str, value: &str) -> bool {
    let starts_with_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    variable.ends_with("_SERVICE_HOST")
        || variable.contains("_SERVICE_PORT")
        || variable.split("_PORT_").skip(1).any(starts_with_number)
        || variable.ends_with("_PORT") && value.contains("://")
}
