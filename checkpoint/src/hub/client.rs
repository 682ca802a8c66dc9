//! Requests to the Hugging Face hub.

use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ftgen_core::interrupt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::environment;
use crate::error::{error, require};
use crate::{Result, json};

const MAX_REDIRECTS: usize = 5;
/// Tries of one request, and transfers in a row that may bring nothing.
pub(super) const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub's rate limits start anew after five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Whether a hash from the hub is safe as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What the hub says of a file.
#[derive(Clone)]
pub(super) struct Listing {
    /// SHA-256 for a large file; Git's hash for a small one.
    pub hash: String,
    pub len: u64,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    /// The hub refuses an expired token even for public files.
    token_is_stale: AtomicBool,
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let endpoint = environment::endpoint();
        // A longer transfer is resumed, so this only bounds how long a stalled one goes unnoticed.
        let transfer = environment::seconds("HF_HUB_DOWNLOAD_TIMEOUT", 120);
        let config = Agent::config_builder()
            .user_agent(concat!("ftgen/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .proxy(environment::proxy(&endpoint)?)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(environment::seconds("HF_HUB_ETAG_TIMEOUT", 10)))
            .timeout_recv_response(Some(transfer))
            .timeout_recv_body(Some(transfer));
        Ok(Self { agent: config.build().into(), endpoint, token: environment::token(), token_is_stale: false.into() })
    }

    pub fn url(&self, repository: &str, revision: &str, file: &str) -> String {
        let path: Vec<_> = file.split('/').map(|word| utf8_percent_encode(word, ESCAPED).to_string()).collect();
        format!("{}/{repository}/resolve/{}/{}", self.endpoint, utf8_percent_encode(revision, ESCAPED), path.join("/"))
    }

    /// Tries again after faults that pass.
    fn send(&self, url: &str, request: impl Fn(&str) -> RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let is_trusted = origin(url) == origin(&self.endpoint) && !self.token_is_stale.load(Ordering::Relaxed);
        let mut token = self.token.as_ref().filter(|_| is_trusted);
        for attempt in 1.. {
            // Lengths and ranges must be those of the file itself.
            let request = request(url).header("Accept-Encoding", "identity");
            let signed =
                token.iter().fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")));
            let (fault, asked_pause) = match signed.call() {
                Err(cause) if is_passing(&cause) => {
                    (format!("the connection to {} broke: {cause}", self.endpoint), None)
                }
                Err(cause) => return Err(error!(Hub, "no such folder, and cannot reach {}: {cause}", self.endpoint)),
                Ok(response) => match response.status().as_u16() {
                    401 if token.take().is_some() => continue,
                    status @ (401 | 403) => {
                        let advice = "check the name, or set HF_TOKEN if the model is gated";
                        return Err(error!(Hub, "no such folder, and the hub refuses it (HTTP {status}): {advice}"));
                    }
                    status @ (408 | 429 | 500..) => (format!("the hub answered HTTP {status}"), asked_pause(&response)),
                    status @ 400.. if status != 404 => return Err(error!(Hub, "the hub answered HTTP {status}")),
                    _ => {
                        self.token_is_stale.fetch_or(is_trusted && token.is_none(), Ordering::Relaxed);
                        return Ok(response);
                    }
                },
            };
            require!(attempt < ATTEMPTS, Hub, "{fault}; try again later");
            let time = asked_pause.unwrap_or(FIRST_PAUSE * (1 << (attempt - 1))).min(LONGEST_PAUSE);
            tracing::warn!("{fault}; trying again in {:.1} s", time.as_secs_f64());
            pause(time)?;
        }
        unreachable!("the attempts are bounded")
    }

    /// The revision's commit, and the file if it has one. An unknown revision has neither.
    pub fn list(&self, url: &str) -> Result<(Option<String>, Option<Listing>)> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            // A redirect to the storage servers carries the facts; they themselves do not know them.
            let response = self.send(&url, |url| self.agent.head(url).config().max_redirects(0).build())?;
            let header = |names: &[&str]| names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok());
            let commit = header(&["x-repo-commit"]).filter(|commit| is_hash(commit)).map(String::from);
            if response.status() == 404 {
                return Ok((commit, None));
            }
            if let Some(place) = header(&["location"]).filter(|_| header(&["x-linked-size"]).is_none()) {
                url = if place.starts_with('/') { format!("{}{place}", origin(&url)) } else { place.to_owned() };
                continue;
            }
            let hash = header(&["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let len = header(&["x-linked-size", "content-length"]).and_then(|len| len.parse().ok());
            return match (commit, hash.filter(|hash| is_hash(hash)), len) {
                (commit @ Some(_), Some(hash), Some(len)) => Ok((commit, Some(Listing { hash: hash.into(), len }))),
                _ => Err(error!(Hub, "{} does not answer like the Hugging Face hub", self.endpoint)),
            };
        }
        Err(error!(Hub, "the hub redirects in circles"))
    }

    /// The paths of a revision's files.
    pub fn files(&self, repository: &str, revision: &str) -> Result<Vec<String>> {
        let url =
            format!("{}/api/models/{repository}/revision/{}", self.endpoint, utf8_percent_encode(revision, ESCAPED));
        let mut response = self.send(&url, |url| self.agent.get(url))?;
        require!(
            response.status() == 200,
            NotFound,
            "no such folder, and the hub does not list that name and revision"
        );
        let text =
            response.body_mut().read_to_string().map_err(|cause| error!(Hub, "the transfer broke off: {cause}"))?;
        let listing = json::parse(&text).map_err(|error| error.within("the hub's list of files"))?.into();
        Ok(json::values_under(&listing, "rfilename")
            .into_iter()
            .filter_map(|name| Some(name.as_str()?.to_owned()))
            .collect())
    }

    /// The bytes of a range that is not empty. A server that ignores ranges sends the rest of the file too.
    pub fn get(&self, url: &str, range: Range<u64>) -> Result<impl Read + use<>> {
        let wanted = format!("bytes={}-{}", range.start, range.end - 1);
        let response = self.send(url, |url| self.agent.get(url).header("Range", &wanted))?;
        let status = response.status().as_u16();
        require!(matches!(status, 200 | 206), Hub, "the hub answered HTTP {status} for a file that it lists");
        let mut body = response.into_body().into_reader();
        if status == 206 {
            return Ok(body.take(range.end - range.start));
        }
        let skipped = std::io::copy(&mut (&mut body).take(range.start), &mut std::io::sink());
        Ok(body.take(if skipped.is_ok() { u64::MAX } else { 0 }))
    }
}

fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path, _)| &url[..path])
}

/// A host that is not there at all is not tried again, so that a machine without a network gets to its cache quickly.
fn is_passing(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Io(cause) => {
            matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
        }
        ureq::Error::Timeout(stage) => !matches!(stage, ureq::Timeout::Connect | ureq::Timeout::Resolve),
        _ => false,
    }
}

/// From `Retry-After: 7`, or from the hub's `RateLimit: "resolvers";r=0;t=7`.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let limit = || {
        header("ratelimit")
            .filter(|_| response.status() == 429)?
            .split(';')
            .find_map(|part| part.trim().strip_prefix("t="))
    };
    header("retry-after").or_else(limit)?.trim().parse().ok().map(Duration::from_secs)
}

fn pause(time: Duration) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        std::thread::sleep(left.min(interrupt::PERIOD));
        interrupt::check()?;
    }
    Ok(())
}
