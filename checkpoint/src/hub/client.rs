//! Requests to the Hugging Face hub, under the variables that its own client honours.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::Result;
use crate::error::{error, require};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer transfer is resumed, so this only bounds how long a stalled one goes unnoticed.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 5;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let path = variable(name)?;
    Some(path.strip_prefix("~/").zip(std::env::home_dir()).map_or(PathBuf::from(&path), |(rest, home)| home.join(rest)))
}

fn home() -> PathBuf {
    let caches =
        || path_variable("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"));
    path_variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub(super) fn cache_folder() -> PathBuf {
    path_variable("HF_HUB_CACHE")
        .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| home().join("hub"))
}

/// Whether a hash from the hub is safe as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What the hub says of a file.
pub(super) struct Listing {
    pub commit: String,
    /// SHA-256 for a large file; Git's hash for a small one.
    pub hash: String,
    pub len: u64,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    pub offline: bool,
}

impl Client {
    pub fn from_environment() -> Self {
        let config = Agent::config_builder()
            .user_agent(concat!("ftgen/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(ANSWER_TIMEOUT))
            .timeout_recv_response(Some(TRANSFER_TIMEOUT))
            .timeout_recv_body(Some(TRANSFER_TIMEOUT));
        let saved =
            || std::fs::read_to_string(path_variable("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
        let is_set =
            |name| variable(name).is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()));
        let token = variable("HF_TOKEN").or_else(saved).filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()),
            offline: is_set("HF_HUB_OFFLINE"),
        }
    }

    pub fn url(&self, repository: &str, revision: &str, file: &str) -> String {
        let escape = |text: &str, kept: &[u8]| -> String {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || kept.contains(&byte);
            text.bytes()
                .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
                .collect()
        };
        format!("{}/{repository}/resolve/{}/{}", self.endpoint, escape(revision, b"-_."), escape(file, b"-_./"))
    }

    fn send(&self, mut request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // Lengths and ranges must be those of the file itself.
        let response = request.header("Accept-Encoding", "identity").call();
        let response =
            response.map_err(|cause| error!(Hub, "no such folder, and cannot reach {}: {cause}", self.endpoint))?;
        let status = response.status().as_u16();
        require!(
            !matches!(status, 401 | 403),
            Hub,
            "no such folder, and the hub refuses it (HTTP {status}): check the name, or set HF_TOKEN if the model is gated"
        );
        require!(status < 400 || status == 404, Hub, "the hub answered HTTP {status}; try again later");
        Ok(response)
    }

    /// `None` if the hub has no such file.
    pub fn list(&self, url: &str) -> Result<Option<Listing>> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            // A redirect to the storage servers carries the facts; they themselves do not know them.
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |names: &[&str]| names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok());
            if response.status() == 404 {
                return Ok(None);
            }
            if let Some(path) = header(&["location"]).filter(|_| header(&["x-linked-size"]).is_none()) {
                let origin = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
                url = format!("{origin}{}", path.strip_prefix(&origin).unwrap_or(path));
                require!(
                    url[origin.len()..].starts_with('/'),
                    Hub,
                    "the hub redirects to another site; set HF_ENDPOINT"
                );
                continue;
            }
            let hash = header(&["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let len = header(&["x-linked-size", "content-length"]).and_then(|len| len.parse().ok());
            return match (header(&["x-repo-commit"]), hash, len) {
                (Some(commit), Some(hash), Some(len)) if is_hash(commit) && is_hash(hash) => {
                    Ok(Some(Listing { commit: commit.into(), hash: hash.into(), len }))
                }
                _ => Err(error!(Hub, "{} does not answer like the Hugging Face hub", self.endpoint)),
            };
        }
        Err(error!(Hub, "the hub redirects in circles"))
    }

    /// The bytes of a range that is not empty.
    pub fn get(&self, url: &str, range: std::ops::Range<u64>) -> Result<impl Read + use<>> {
        let response =
            self.send(self.agent.get(url).header("Range", format!("bytes={}-{}", range.start, range.end - 1)))?;
        let status = response.status().as_u16();
        require!(matches!(status, 200 | 206), Hub, "the hub answered HTTP {status} for a file that it lists");
        let mut body = response.into_body().into_reader();
        if status == 200 {
            // The server ignored the range.
            let skipped = std::io::copy(&mut (&mut body).take(range.start), &mut std::io::sink());
            require!(skipped.is_ok_and(|bytes| bytes == range.start), Hub, "the transfer broke off");
        }
        Ok(body.take(range.end - range.start))
    }
}
