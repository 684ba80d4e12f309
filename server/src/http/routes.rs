//! Routes requests by their path. Every route is read-only.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};

use crate::http::api::{self, HttpError, Query};
use crate::http::{Monitor, health, metrics};

type Response = hyper::Response<Full<Bytes>>;

const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
/// The content security policy: even if a record were taken for markup, it could run and fetch
/// nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// The paths that scrapers and probes request.
const OPEN_PATHS: [&str; 3] = ["/metrics", "/health", "/ready"];

macro_rules! asset {
    ($file:literal, $kind:expr) => {
        (concat!("/", $file), $kind, include_str!(concat!("../../console/", $file)))
    };
}

/// Each file of the console: its path, its type and its contents.
const ASSETS: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../../console/index.html")),
    asset!("address.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("console.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("frame.js", SCRIPT),
    asset!("icon.svg", "image/svg+xml"),
    asset!("poll.js", SCRIPT),
    asset!("rates.js", SCRIPT),
    asset!("reading.js", SCRIPT),
    asset!("text.js", SCRIPT),
    asset!("theme.js", SCRIPT),
    asset!("pages/cache.js", SCRIPT),
    asset!("pages/group.js", SCRIPT),
    asset!("pages/groups.js", SCRIPT),
    asset!("pages/overview.js", SCRIPT),
    asset!("pages/records.js", SCRIPT),
    asset!("pages/topic.js", SCRIPT),
    asset!("pages/topics.js", SCRIPT),
    asset!("parts/blocks.js", SCRIPT),
    asset!("parts/chart.js", SCRIPT),
    asset!("parts/health.js", SCRIPT),
    asset!("parts/record.js", SCRIPT),
    asset!("parts/stages.js", SCRIPT),
    asset!("parts/strip.js", SCRIPT),
    asset!("parts/table.js", SCRIPT),
    asset!("styles/figures.css", STYLE),
    asset!("styles/layout.css", STYLE),
    asset!("styles/parts.css", STYLE),
    asset!("styles/theme.css", STYLE),
];

pub(crate) async fn handle(
    monitor: Arc<Monitor>,
    request: Request<Incoming>,
    local: IpAddr,
    peer: IpAddr,
) -> Response {
    let (path, access) = (request.uri().path(), &monitor.access);
    let host = request.headers().get(header::HOST).map(|host| host.to_str().unwrap_or_default());
    let is_open = OPEN_PATHS.contains(&path) && (!access.is_loopback || host.is_none());
    if !is_open && !host.is_some_and(|host| access.allows_host(host, local)) {
        let why = "the Host header does not name this node. To allow a name, add it to http.allowed.hosts";
        return error_response(HttpError(StatusCode::FORBIDDEN, why.into()));
    }
    if let Err(why) = access.allows_console(local, peer)
        && !OPEN_PATHS.contains(&path)
    {
        return error_response(HttpError(StatusCode::FORBIDDEN, why.into()));
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response =
            error_response(HttpError(StatusCode::METHOD_NOT_ALLOWED, "this is read-only".into()));
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    if let Some((_, kind, contents)) = ASSETS.iter().find(|asset| asset.0 == path) {
        return respond(StatusCode::OK, kind, *contents);
    }
    let query = Query::parse(request.uri().query().unwrap_or_default());
    let route = match path {
        "/health" => return probe_response(health::health(&monitor.inspector)),
        "/ready" => return probe_response(health::readiness(&monitor.inspector)),
        "/metrics" => {
            let kind = "text/plain; version=0.0.4; charset=utf-8";
            return on_worker_thread(move || {
                respond(StatusCode::OK, kind, metrics::render(&monitor))
            })
            .await;
        }
        "/api/node" => api::node,
        "/api/topics" => api::topics,
        "/api/topic" => api::topic,
        "/api/groups" => api::groups,
        "/api/cache" => api::cache,
        "/api/records" => api::records,
        _ => {
            let message = "there is no such page".into();
            return error_response(HttpError(StatusCode::NOT_FOUND, message));
        }
    };
    let json = |body: String| respond(StatusCode::OK, "application/json", body);
    on_worker_thread(move || route(&monitor, &query).map_or_else(error_response, json)).await
}

/// Builds a response on a worker thread. A job that has not begun is cancelled when its connection
/// closes, so that jobs cannot pile up.
async fn on_worker_thread(respond: impl FnOnce() -> Response + Send + 'static) -> Response {
    struct Abort(tokio::task::AbortHandle);
    impl Drop for Abort {
        fn drop(&mut self) {
            self.0.abort();
        }
    }
    let task = tokio::task::spawn_blocking(respond);
    let _abort = Abort(task.abort_handle());
    task.await.expect("a panic ends the process")
}

fn probe_response(outcome: Result<(), impl Into<String>>) -> Response {
    match outcome {
        Ok(()) => respond(StatusCode::OK, TEXT, "ok\n"),
        Err(why) => error_response(HttpError(StatusCode::SERVICE_UNAVAILABLE, why.into())),
    }
}

fn error_response(HttpError(status, why): HttpError) -> Response {
    respond(status, TEXT, why + "\n")
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
