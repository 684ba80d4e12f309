//! Routes requests by their path. No route changes anything but a session.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};

use crate::http::api::{self, Query};
use crate::http::assets::ASSETS;
use crate::http::viewer::Viewer;
use crate::http::{HttpError, Monitor, health, metrics};

type Response = hyper::Response<Full<Bytes>>;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const MAX_LOGIN_BYTES: usize = 4 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// The content security policy: even if a record were taken for markup, it could run and fetch
/// nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// The paths that scrapers and probes request.
const OPEN_PATHS: [&str; 3] = ["/metrics", "/health", "/ready"];
const RECORD_PATHS: [&str; 3] = ["/api/records", "/api/record", "/api/download"];

/// One request reads records at a time, since a batch is decompressed whole. The others wait here and
/// not on a worker thread, so that scrapes and other pages go on.
static READING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// The two ends of a request's connection.
pub(crate) struct Ends {
    pub local: IpAddr,
    pub peer: IpAddr,
    /// Whether the connection came to `https.listener`.
    pub has_tls: bool,
    pub client_certificate: Option<Vec<u8>>,
}

pub(crate) async fn handle(
    monitor: Arc<Monitor>,
    request: Request<Incoming>,
    ends: &Ends,
) -> Response {
    route(monitor, request, ends).await.unwrap_or_else(error_response)
}

fn header_text(request: &Request<Incoming>, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

async fn route(
    monitor: Arc<Monitor>,
    request: Request<Incoming>,
    ends: &Ends,
) -> Result<Response, HttpError> {
    let (path, access, host) =
        (request.uri().path(), &monitor.access, header_text(&request, header::HOST));
    // Metrics and probes name topics whatever the ACLs say, so users who log in do not get them.
    let is_for_scrapers = OPEN_PATHS.contains(&path) && !ends.has_tls;
    let is_open = is_for_scrapers && (!access.is_loopback || host.is_none());
    if !is_open && !host.is_some_and(|host| access.allows_host(host, ends.local)) {
        let why = "the Host header does not name this node. To allow a name, add it to http.allowed.hosts";
        return Err(HttpError(StatusCode::FORBIDDEN, why.into()));
    }
    if !is_for_scrapers && !ends.has_tls {
        access
            .allows_console(ends.local, ends.peer)
            .map_err(|why| HttpError(StatusCode::FORBIDDEN, why.into()))?;
    }
    if ends.has_tls
        && request.method() == Method::POST
        && ["/api/login", "/api/logout"].contains(&path)
    {
        return change_session(monitor, request, ends.peer).await;
    } else if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response =
            error_response(HttpError(StatusCode::METHOD_NOT_ALLOWED, "this is read-only".into()));
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(response);
    }
    if let Some((_, kind, contents)) = ASSETS.iter().find(|asset| asset.0 == path) {
        return Ok(respond(StatusCode::OK, kind, *contents));
    }
    let cookies = header_text(&request, header::COOKIE).unwrap_or_default();
    let viewer = match monitor.login.as_ref().filter(|_| ends.has_tls) {
        Some(login) => login.viewer(ends.peer, ends.client_certificate.as_deref(), cookies)?,
        None => Viewer::default(),
    };
    let query = Query::parse(request.uri().query().unwrap_or_default());
    let turn = if RECORD_PATHS.contains(&path) { Some(READING.lock().await) } else { None };
    let route = match path {
        "/health" if is_for_scrapers => {
            return Ok(probe_response(health::health(&monitor.inspector)));
        }
        "/ready" if is_for_scrapers => {
            return Ok(probe_response(health::readiness(&monitor.inspector)));
        }
        "/metrics" if is_for_scrapers => {
            let kind = "text/plain; version=0.0.4; charset=utf-8";
            return Ok(on_worker_thread(move || {
                respond(StatusCode::OK, kind, metrics::render(&monitor))
            })
            .await);
        }
        "/api/download" => {
            let (name, bytes) =
                on_worker_thread(move || (api::download(&monitor, &viewer, &query), turn).0)
                    .await?;
            let response = respond(StatusCode::OK, "application/octet-stream", bytes);
            return Ok(with_header(
                response,
                header::CONTENT_DISPOSITION,
                &format!("attachment; filename=\"{name}\""),
            ));
        }
        "/api/node" => api::node,
        "/api/cluster" => api::cluster,
        "/api/history" => api::history,
        "/api/topics" => api::topics,
        "/api/topic" => api::topic,
        "/api/groups" => api::groups,
        "/api/links" => api::links,
        "/api/cache" => api::cache,
        "/api/records" => api::records,
        "/api/record" => api::record,
        _ => return Err(HttpError(StatusCode::NOT_FOUND, "there is no such page".into())),
    };
    let body = on_worker_thread(move || (route(&monitor, &viewer, &query), turn).0).await?;
    Ok(respond(StatusCode::OK, JSON, body))
}

async fn change_session(
    monitor: Arc<Monitor>,
    request: Request<Incoming>,
    peer: IpAddr,
) -> Result<Response, HttpError> {
    // A browser lets another site send JSON only with this node's consent, which it never gives.
    if header_text(&request, header::CONTENT_TYPE) != Some(JSON) {
        return Err(HttpError(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!("the Content-Type must be {JSON}"),
        ));
    }
    let login = monitor.login.clone().expect("https.listener has a login");
    let cookie = if request.uri().path() == "/api/logout" {
        login.log_out(header_text(&request, header::COOKIE).unwrap_or_default())
    } else {
        let body = Limited::new(request.into_body(), MAX_LOGIN_BYTES).collect();
        let body = tokio::time::timeout(BODY_TIMEOUT, body).await.ok().and_then(Result::ok);
        let credentials = body.and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
        let why = "the body must be a JSON object of at most 4 KiB, with a user and a password";
        let credentials = credentials.ok_or(HttpError(StatusCode::BAD_REQUEST, why.into()))?;
        on_worker_thread(move || login.log_in(peer, &credentials)).await?
    };
    Ok(with_header(respond(StatusCode::OK, JSON, "{}"), header::SET_COOKIE, &cookie))
}

fn with_header(mut response: Response, name: header::HeaderName, value: &str) -> Response {
    response.headers_mut().extend(HeaderValue::from_str(value).ok().map(|value| (name, value)));
    response
}

/// Builds a response on a worker thread. A job that has not begun is cancelled when its connection
/// closes, so that jobs cannot pile up.
async fn on_worker_thread<T: Send + 'static>(respond: impl FnOnce() -> T + Send + 'static) -> T {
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
