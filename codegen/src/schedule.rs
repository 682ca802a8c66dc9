//! The choices that change a kernel's speed but not its result.

use std::collections::BTreeMap;

use ftgen_runtime::profile::{Hardware, Profile};
use serde::{Deserialize, Serialize};

use crate::{Error, Key, Result};

/// One choice of a family.
#[derive(Clone, Debug, PartialEq)]
pub struct Knob {
    pub name: &'static str,
    pub default: i64,
    /// What `ftgen tune` tries.
    pub candidates: Vec<i64>,
}

impl Knob {
    pub fn new(name: &'static str, default: i64, candidates: impl IntoIterator<Item = i64>) -> Self {
        Self { name, default, candidates: candidates.into_iter().collect() }
    }
}

/// Values by knob. A knob that is absent has its default, and a name that a family lacks means nothing to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Schedule(pub BTreeMap<String, i64>);

impl Schedule {
    /// What `ftgen tune` found. A profile outlives ftgen's versions, so a setting that is no candidate now is dropped.
    pub fn tuned(profile: &Profile, key: &Key, hardware: &Hardware) -> Self {
        let (mut settings, knobs) = (profile.schedule(key, hardware), crate::knobs(key));
        settings.retain(|name, value| knobs.iter().any(|knob| knob.name == name && knob.candidates.contains(value)));
        Self(settings)
    }

    /// The value of one of these knobs.
    pub fn value(&self, knobs: &[Knob], name: &str) -> i64 {
        let default = || knobs.iter().find(|knob| knob.name == name).expect("a knob of this family").default;
        self.0.get(name).copied().unwrap_or_else(default)
    }

    pub fn with(mut self, name: &str, value: i64) -> Self {
        self.0.insert(name.to_owned(), value);
        self
    }
}

/// Parses `name=value,name=value`.
impl std::str::FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let setting = |text: &str| {
            let parsed = text.split_once('=').and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
            parsed.ok_or_else(|| Error::Input(format!("{text:?} is not of the form knob=number")))
        };
        text.split(',').filter(|text| !text.is_empty()).map(setting).collect::<Result<_>>().map(Self)
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(","))
    }
}
