//! The variables that the hub's own client honours.

use std::path::PathBuf;
use std::time::Duration;

use ureq::Proxy;

use crate::Result;
use crate::error::error;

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

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()))
}

pub(super) fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE")
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into()
}

pub(super) fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(path_variable("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(super) fn seconds(name: &str, default: u64) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(default).clamp(1, 86_400))
}

/// The proxy for the endpoint's scheme comes before the one for all schemes, as in Python and unlike in ureq.
pub(super) fn proxy(endpoint: &str) -> Result<Option<Proxy>> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let own = if endpoint.starts_with("http:") { "http_proxy" } else { "https_proxy" };
    let Some(address) = either_case(own).or_else(|| either_case("all_proxy")) else { return Ok(None) };
    let build = || {
        let named = Proxy::new(&address)?;
        let mut proxy = Proxy::builder(named.protocol()).host(named.host()).port(named.port());
        if let Some(user) = named.username() {
            proxy = proxy.username(user).password(named.password().unwrap_or_default());
        }
        either_case("no_proxy")
            .unwrap_or_default()
            .split(',')
            .fold(proxy, |proxy, host| proxy.no_proxy(host.trim()))
            .build()
    };
    build().map(Some).map_err(|cause| error!(Hub, "the proxy in {own} or all_proxy cannot be used: {cause}"))
}
