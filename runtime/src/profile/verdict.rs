//! Chooses between `hybrid` and `offload` from bandwidths measured on experts like the served ones.

use ftgen_formats::LayerSpec;
use serde::{Deserialize, Serialize};

use super::{Hardware, Profile, log_once};
use crate::Backend;

/// The CPU's GB/s depends on the experts' size, so a measurement carries no further than this factor.
const SIZE_REACH: f64 = 2.0;
/// Knowing only the two rates, the CPU must be this many times faster than the link to pay for the handshake.
const PLAIN_RATIO: f64 = 2.0;
/// `hybrid` keeps every core busy, so it must save this share of the time spent on misses.
const LEAST_SAVING: f64 = 0.05;

/// What is known of a layer that is served or was measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub format: String,
    /// Hidden, intermediate, experts, top-k.
    pub geometry: Option<[usize; 4]>,
    pub expert_bytes: Option<usize>,
}

/// What `ftgen bench bw` measured for one layer. Rates are in GB/s of source bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bandwidth {
    pub hardware: Hardware,
    #[serde(flatten)]
    pub layer: Served,
    pub cpu_gbps: f64,
    pub link_gbps: f64,
    pub overlap: Option<Overlap>,
}

/// The CPU and the link while both read host memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overlap {
    pub cpu_gbps: f64,
    pub link_gbps: f64,
    /// What a step that gives the CPU any work costs beyond its bytes.
    pub fixed_us: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub backend: Backend,
    /// The share of a hybrid step's misses that the link should start with.
    pub fetch_fraction: f64,
    pub reason: String,
}

impl From<&LayerSpec> for Served {
    fn from(layer: &LayerSpec) -> Self {
        let geometry = [layer.hidden, layer.intermediate, layer.experts, layer.top_k];
        Self { format: layer.format_name(), geometry: Some(geometry), expert_bytes: Some(layer.source_bytes()) }
    }
}

impl Served {
    /// The command that measures this layer.
    pub fn command(&self) -> String {
        let geometry = self.geometry.map(|[h, i, e, k]| format!(" --geometry {h},{i},{e},{k}")).unwrap_or_default();
        format!("ftgen bench bw --format {}{geometry}", self.format)
    }

    /// How many times larger one's experts are than the other's, if both sizes are known.
    fn size_gap(&self, other: &Self) -> Option<f64> {
        let ratio = self.expert_bytes? as f64 / other.expert_bytes? as f64;
        Some(ratio.max(ratio.recip()))
    }
}

impl Profile {
    /// The entry of this format and hardware at the same geometry, or else the nearest in size within reach.
    pub fn bandwidth(&self, served: &Served, hardware: &Hardware) -> Option<&Bandwidth> {
        let of_format = |entry: &&Bandwidth| entry.layer.format.eq_ignore_ascii_case(&served.format);
        let entries = self.bandwidths.iter().rev().filter(of_format);
        let (ours, foreign): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.hardware == *hardware);
        // An entry with no size applies, but after any that is known to fit.
        let gap = |entry: &Bandwidth| entry.layer.size_gap(served).unwrap_or(SIZE_REACH);
        let exact = ours.iter().find(|entry| served.geometry.is_some() && entry.layer.geometry == served.geometry);
        let nearest = ours.iter().min_by(|a, b| gap(a).total_cmp(&gap(b)));
        let found = exact.or(nearest.filter(|entry| gap(entry) <= SIZE_REACH));
        let mib = |layer: &Served| layer.expert_bytes.unwrap_or(0) as f64 / f64::from(1 << 20);
        let skipped = match (found, nearest, foreign.first()) {
            (None, Some(entry), _) => {
                format!("on experts of {:.2} MiB, and this model's have {:.2} MiB", mib(&entry.layer), mib(served))
            }
            (None, None, Some(entry)) => format!("on {}, and this is {hardware}", entry.hardware),
            _ => return found.copied(),
        };
        let (format, command) = (&served.format, served.command());
        log_once(format!("the profile's {format} entry is not applied: it was measured {skipped}; run `{command}`"));
        None
    }

    /// `cached` is the share of the experts that the GPU's cache holds. `None` means that nothing measured applies.
    pub fn verdict(&self, served: &Served, hardware: &Hardware, cached: Option<f64>) -> Option<Verdict> {
        Some(self.bandwidth(served, hardware)?.verdict(served, cached))
    }
}

impl Bandwidth {
    pub fn verdict(&self, served: &Served, cached: Option<f64>) -> Verdict {
        let (cpu, link) = self.overlap.map_or((self.cpu_gbps, self.link_gbps), |both| (both.cpu_gbps, both.link_gbps));
        let (hybrid, reason) = match self.miss_costs(served, cached.unwrap_or(0.0)) {
            Some((hybrid, offload)) => (
                hybrid < (1.0 - LEAST_SAVING) * offload,
                format!("a step's misses should take {hybrid:.0} µs with the CPU and {offload:.0} µs without"),
            ),
            None => (
                self.cpu_gbps > PLAIN_RATIO * self.link_gbps,
                format!("the CPU runs at {:.1} GB/s and the link at {:.1}", self.cpu_gbps, self.link_gbps),
            ),
        };
        let fetch_fraction = if cpu > 0.0 && link >= 0.0 { link / (cpu + link) } else { 1.0 };
        Verdict { backend: if hybrid { Backend::Hybrid } else { Backend::Offload }, fetch_fraction, reason }
    }

    /// The mean µs that one token's misses take, as (hybrid, offload). Experts are not divided, and a step with one
    /// small miss gains nothing from the CPU, so this sums over the binomial distribution of the misses.
    fn miss_costs(&self, served: &Served, cached: f64) -> Option<(f64, f64)> {
        let (both, bytes, [.., top_k]) = (self.overlap?, served.expert_bytes? as f64, served.geometry?);
        let micros = |experts: usize, gbps: f64| experts as f64 * bytes / gbps / 1e3;
        let split = |fetched: usize, computed: usize| match (fetched, computed) {
            (_, 0) => micros(fetched, self.link_gbps),
            (0, _) => both.fixed_us + micros(computed, self.cpu_gbps),
            _ => micros(fetched, both.link_gbps).max(both.fixed_us + micros(computed, both.cpu_gbps)),
        };
        // That of uniform routes. Real ones miss less, but then the choice matters less too.
        let miss = 1.0 - cached.clamp(0.0, 1.0);
        let (mut hybrid, mut offload, mut ways) = (0.0, 0.0, 1.0);
        for misses in 1..=top_k {
            ways *= (top_k + 1 - misses) as f64 / misses as f64;
            let chance = ways * miss.powi(misses as i32) * (1.0 - miss).powi((top_k - misses) as i32);
            hybrid += chance * (0..=misses).map(|fetched| split(fetched, misses - fetched)).fold(f64::MAX, f64::min);
            offload += chance * split(misses, 0);
        }
        Some((hybrid, offload))
    }
}
