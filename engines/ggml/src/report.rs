//! What the plug-in tells its user: a line on standard error for each fact, and JSON where `FTGEN_REPORT` says.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, Instant};

use ftgen::embed::{Declined, EngineReport};

use crate::ggml::layer_number;
use crate::instance::Instance;
use crate::{guard, lock};

/// A program may end without its exit handlers, as llama-cli does on Ctrl-C.
const WRITE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Journal {
    /// Its instances are those that have ended.
    report: EngineReport,
    running: Vec<Weak<Instance>>,
    said: BTreeSet<String>,
    written: Option<Instant>,
}

static JOURNAL: LazyLock<Mutex<Journal>> = LazyLock::new(Mutex::default);
static STEPS: AtomicU64 = AtomicU64::new(0);
/// In a folder, each process has a file of its own.
static PATH: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let path = std::path::absolute(std::env::var_os("FTGEN_REPORT")?).ok()?;
    Some(if path.is_dir() { path.join(format!("{}.json", std::process::id())) } else { path })
});

impl Journal {
    /// Returns false if it has been said before.
    fn say(&mut self, line: String) -> bool {
        let is_new = !self.said.contains(&line);
        if is_new {
            // A closed stream is no reason to fail a step.
            let _ = writeln!(std::io::stderr(), "ftgen: {line}");
            self.said.insert(line);
        }
        is_new
    }

    fn write(&mut self, running: Vec<ftgen::Report>) {
        let Some(path) = &*PATH else { return };
        let mut report = EngineReport { steps: STEPS.load(Ordering::Relaxed), ..self.report.clone() };
        report.instances.extend(running.iter().filter_map(|report| serde_json::to_value(report).ok()));
        self.written = Some(Instant::now());
        if let Err(error) = ftgen_core::disk::write_atomically(path, ftgen::embed::to_json(&report).as_bytes()) {
            self.say(format!("cannot write the report: {error}"));
        }
    }
}

pub fn begin() {
    extern "C" fn finish() {
        guard((), || {
            let running: Vec<_> = lock(&JOURNAL).running.iter().filter_map(Weak::upgrade).collect();
            let reports = running.iter().filter_map(|instance| instance.report()).collect();
            lock(&JOURNAL).write(reports);
        });
    }
    lock(&JOURNAL).write(Vec::new());
    if PATH.is_some() {
        ftgen_core::os::process::at_exit(finish);
    }
}

pub fn note(line: String) {
    let mut journal = lock(&JOURNAL);
    if journal.say(line.clone()) {
        journal.report.notes.push(line);
        journal.write(Vec::new());
    }
}

/// One line stands for all the layers that share a reason.
pub fn decline(tensor: &str, reason: &str) {
    let layer = layer_number(tensor);
    let (declined, mut journal) = (Declined { layer, reason: reason.to_owned() }, lock(&JOURNAL));
    if !journal.report.declined.contains(&declined) {
        journal.say(format!("leaves experts to ggml: {reason}"));
        journal.report.declined.push(declined);
        journal.write(Vec::new());
    }
}

pub fn serves(instance: &Arc<Instance>, line: String) {
    let mut journal = lock(&JOURNAL);
    journal.running.retain(|instance| instance.strong_count() > 0);
    journal.running.push(Arc::downgrade(instance));
    journal.say(line);
}

pub fn count_step() {
    let first = STEPS.fetch_add(1, Ordering::Relaxed) == 0;
    if PATH.is_some() {
        let mut journal = lock(&JOURNAL);
        if first || journal.written.is_none_or(|time| time.elapsed() > WRITE_EVERY) {
            journal.write(Vec::new());
        }
    }
}

pub fn ended(last: Option<ftgen::Report>) {
    let mut journal = lock(&JOURNAL);
    journal.report.instances.extend(last.and_then(|report| serde_json::to_value(report).ok()));
    journal.write(Vec::new());
}
