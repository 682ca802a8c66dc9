//! The kernel templates, embedded so that an installed `ftgen` needs no files beside it.

use include_dir::{Dir, include_dir};

static CPU: Dir = include_dir!("$CARGO_MANIFEST_DIR/cpu");
static GPU: Dir = include_dir!("$CARGO_MANIFEST_DIR/gpu");

/// Every template as (path below `templates/`, text).
pub fn all() -> Vec<(String, &'static str)> {
    let mut found = Vec::new();
    let mut folders = vec![("cpu", &CPU), ("gpu", &GPU)];
    while let Some((root, folder)) = folders.pop() {
        folders.extend(folder.dirs().map(|inner| (root, inner)));
        for file in folder.files() {
            found.extend(file.contents_utf8().map(|text| (format!("{root}/{}", file.path().display()), text)));
        }
    }
    found
}
