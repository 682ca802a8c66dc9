//! The choices that change a kernel's speed but not its result.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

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
    /// Settings that `ftgen tune` stored. A profile outlives ftgen's versions, so one that is no candidate now is dropped.
    pub fn stored(mut settings: BTreeMap<String, i64>, key: &Key) -> Self {
        let knobs = crate::knobs(key);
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

/// The one way in which a family reads its schedule: a value that it cannot use is an error.
pub(crate) struct Choices<'a> {
    knobs: Vec<Knob>,
    schedule: &'a Schedule,
}

impl<'a> Choices<'a> {
    pub fn new(knobs: Vec<Knob>, schedule: &'a Schedule) -> Self {
        Self { knobs, schedule }
    }

    /// A value that passes a test, which `demand` puts in words.
    pub fn checked(&self, name: &str, demand: impl std::fmt::Display, test: impl Fn(i64) -> bool) -> Result<i64> {
        match self.schedule.value(&self.knobs, name) {
            value if test(value) => Ok(value),
            value => Err(Error::Input(format!("the knob {name} is {value}; it must be {demand}"))),
        }
    }

    /// A value in a range; the range's start for a knob that this unit lacks.
    pub fn within(&self, name: &str, range: RangeInclusive<usize>) -> Result<usize> {
        if self.knobs.iter().all(|knob| knob.name != name) {
            return Ok(*range.start());
        }
        let is_within = |value| usize::try_from(value).is_ok_and(|value| range.contains(&value));
        Ok(self.checked(name, format_args!("{} to {}", range.start(), range.end()), is_within)? as usize)
    }

    pub fn power_of_two(&self, name: &str, range: RangeInclusive<u32>) -> Result<u32> {
        let fits = |value| u32::try_from(value).is_ok_and(|value| value.is_power_of_two() && range.contains(&value));
        Ok(self.checked(name, format_args!("a power of two from {} to {}", range.start(), range.end()), fits)? as u32)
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
