//! Fills the templates.

use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Serialize;
use tera::{Context, Tera};

use crate::{Error, Result};

/// A family's source, with what the runtime must know to launch it.
pub struct Generated {
    pub source: String,
    pub plan: serde_json::Value,
}

impl Generated {
    pub fn new(source: String, plan: &impl Serialize) -> Self {
        Self { source, plan: serde_json::to_value(plan).expect("a plan has only plain data") }
    }
}

static TEMPLATES: LazyLock<Result<Tera, String>> = LazyLock::new(|| {
    // Kernel authors point this at `templates/` to try an edit without rebuilding.
    let folder = std::env::var_os("FTGEN_TEMPLATES").map(PathBuf::from);
    let text = |name: &str, embedded: &str| match &folder {
        Some(folder) => std::fs::read_to_string(folder.join(name)).unwrap_or_else(|_| embedded.to_owned()),
        None => embedded.to_owned(),
    };
    let templates = ftgen_templates::all().into_iter().map(|(name, embedded)| (text(&name, embedded), name));
    let mut tera = Tera::default();
    tera.add_raw_templates(templates.map(|(text, name)| (name, text))).map_err(|error| error.to_string())?;
    Ok(tera)
});

/// Renders a template, named by its path below `templates/`, with the members of `context` as its variables.
pub fn render(template: &str, context: &impl Serialize) -> Result<String> {
    let tera = TEMPLATES.as_ref().map_err(|error| Error::Compile(error.clone()))?;
    Context::from_serialize(context)
        .and_then(|context| tera.render(template, &context))
        .map_err(|error| Error::Compile(format!("template {template}: {error}")))
}
