//! Sizes as people read and type them.

use crate::Error;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Bytes. Every size that ftgen prints is in binary units, as memory is sold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = self.0 as f64 / 1024f64.powi(power as i32);
        formatter.pad(&format!("{number:.*} {}", usize::from(power > 0), UNITS[power]))
    }
}

/// `24G`, `24 GB`, `24GiB` and a bare `24` are all 24 GiB. A bare number too large for that counts bytes.
impl std::str::FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = || Error::Input(format!("{text:?} is no size such as 24G or 512MiB"));
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let number: f64 = number.trim().parse().map_err(|_| wrong())?;
        let power = match unit {
            "" if number < 1e6 => 3,
            "" | "b" => 0,
            _ => {
                let letter = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
                1 + ["k", "m", "g", "t"].iter().position(|own| *own == letter).ok_or_else(wrong)?
            }
        };
        let bytes = number * 1024f64.powi(power as i32);
        if (0.0..1e18).contains(&bytes) { Ok(Self(bytes as u64)) } else { Err(wrong()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["24G", "24 GB", "24gib", "24", "24576M", " 0.0234375T", "25769803776"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), "24.0 GiB", "{text}");
        }
        for text in ["", "G", "-1G", "24 bananas", "1e30", "nan", "1,5G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
