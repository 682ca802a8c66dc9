//! A hub repository, and a model in it, as people write them.

use percent_encoding::percent_decode_str;

use crate::Result;
use crate::error::error;
use crate::gguf::shard_stem;

const SITES: [&str; 4] = ["huggingface.co/", "www.huggingface.co/", "hf.co/", "hf://"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HubName {
    /// `OWNER/MODEL`
    pub repository: String,
    pub revision: Option<String>,
    /// A GGUF file's path.
    pub file: Option<String>,
    /// A part of a GGUF file's name, such as `Q4_K_M`.
    pub tag: Option<String>,
}

impl HubName {
    /// `OWNER/MODEL`, followed by `:TAG` or `/PATH.gguf`; or the address of one of its pages or files. What looks like a
    /// mistyped path never goes to the hub.
    pub fn parse(name: &str) -> Option<Self> {
        let bare = name.strip_prefix("https://").or(name.strip_prefix("http://")).unwrap_or(name);
        let page = SITES.iter().find_map(|site| bare.strip_prefix(site));
        let path = match page {
            Some(page) => {
                percent_decode_str(page.split(['?', '#']).next()?.trim_end_matches('/')).decode_utf8().ok()?
            }
            None => name.into(),
        };
        let (path, tag) = path.split_once(':').map_or((&*path, None), |(path, tag)| (path, Some(tag)));
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
        };
        let words: Vec<_> = path.split('/').collect();
        let [owner, model, rest @ ..] = &words[..] else { return None };
        let is_file = [".gguf", ".json", ".safetensors", ".ftgen"].iter().any(|extension| model.ends_with(extension));
        if is_file || !words.iter().chain(&tag).all(|word| is_word(word)) {
            return None;
        }
        let mut name = Self { repository: format!("{owner}/{model}"), tag: tag.map(Into::into), ..Self::default() };
        let rest = match rest {
            ["tree" | "blob" | "resolve", revision, rest @ ..] if page.is_some() => {
                name.revision = Some(revision.to_string());
                rest
            }
            rest => rest,
        };
        match rest.last() {
            None => {}
            Some(file) if file.ends_with(".gguf") => name.file = Some(rest.join("/")),
            Some(_) if page.is_none() => return None,
            // A quantization's folder. Any other file stands for its repository.
            Some(folder) if words[2] == "tree" => name.tag = Some(folder.to_string()),
            Some(_) => {}
        }
        Some(name)
    }

    /// The one of a repository's GGUF models that is meant.
    pub(crate) fn choose(&self, models: &[String]) -> Result<String> {
        let stem = |model: &String| shard_stem(model).unwrap_or(model.trim_end_matches(".gguf")).to_ascii_lowercase();
        let tag = self.tag.as_deref().unwrap_or_default().to_ascii_lowercase();
        let ends_in_tag = |model: &&String| {
            stem(model).strip_suffix(&tag).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
        };
        // Q4_K_M is not UD-Q4_K_M, where a repository has both.
        let exact =
            models.iter().filter(ends_in_tag).filter(|_| self.tag.is_some()).min_by_key(|model| stem(model).len());
        let alike: Vec<_> = models.iter().filter(|model| stem(model).contains(&tag)).collect();
        match (exact, &alike[..]) {
            (Some(model), _) | (None, &[model]) => Ok(model.clone()),
            (None, []) => Err(error!(NotFound, "no GGUF model of the repository is named so; it has {models:?}")),
            (None, _) => Err(error!(
                BadOptions,
                "name one of its GGUF models, as OWNER/MODEL:Q4_K_M or OWNER/MODEL/FILE.gguf: {alike:?}"
            )),
        }
    }
}
