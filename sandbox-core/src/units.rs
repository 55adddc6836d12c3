//! Sizes and durations, as people type them.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, Result};

/// A number of bytes.
///
/// Parses `512MiB`, `1.5 GB` or a plain count, in any case. `KB`, `MB`, `GB` and `TB` are powers
/// of 1000. `KiB`, `Ki` and `K`, and so on, are powers of 1024, as Docker reads them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(u64);

impl ByteSize {
    /// `count` bytes.
    pub const fn bytes(count: u64) -> Self {
        Self(count)
    }

    /// `count` × 1024 bytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// `count` × 1024² bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// `count` × 1024³ bytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The number of bytes.
    pub const fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The largest unit that is exact.
        const UNITS: [(u64, &str); 7] = [
            (1 << 40, "TiB"),
            (1_000_000_000_000, "TB"),
            (1 << 30, "GiB"),
            (1_000_000_000, "GB"),
            (1 << 20, "MiB"),
            (1_000_000, "MB"),
            (1 << 10, "KiB"),
        ];
        let (factor, unit) = UNITS
            .into_iter()
            .find(|(factor, _)| self.0 != 0 && self.0.is_multiple_of(*factor))
            .unwrap_or((1, "B"));
        f.pad(&format!("{}{unit}", self.0 / factor))
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_size(&text.trim().to_lowercase()).map(Self).ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a size"))
                .with_fix("write a number and a unit, such as 512MiB or 1.5GB")
        })
    }
}

/// Parses a trimmed, lower-case size. The arithmetic is in integers, so that `1.1GB` is exact.
fn parse_size(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let factor = bytes_per_unit(&text[number.len()..])?;
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let is_fraction_of_a_byte = factor == 1 && scale != 1;
    if is_fraction_of_a_byte {
        return None;
    }
    (u128::from(digits) * factor / scale).try_into().ok()
}

fn bytes_per_unit(unit: &str) -> Option<u128> {
    const KILO: u128 = 1000;
    const KIBI: u128 = 1024;
    Some(match unit {
        "" | "b" | "byte" | "bytes" => 1,
        "kb" | "kilobyte" | "kilobytes" => KILO,
        "mb" | "megabyte" | "megabytes" => KILO.pow(2),
        "gb" | "gigabyte" | "gigabytes" => KILO.pow(3),
        "tb" | "terabyte" | "terabytes" => KILO.pow(4),
        "k" | "ki" | "kib" | "kibibyte" | "kibibytes" => KIBI,
        "m" | "mi" | "mib" | "mebibyte" | "mebibytes" => KIBI.pow(2),
        "g" | "gi" | "gib" | "gibibyte" | "gibibytes" => KIBI.pow(3),
        "t" | "ti" | "tib" | "tebibyte" | "tebibytes" => KIBI.pow(4),
        _ => return None,
    })
}

impl Serialize for ByteSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(self.0)
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar_text(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Parses a duration such as `30s`, `10m`, `1.5h` or `1h 30min`. The unit is required.
pub fn parse_duration(text: &str) -> Result<Duration> {
    Ok(sandkit_support::parse_duration(text)?)
}

/// Deserialises a string or a whole number as text, because config files have both `user = "ann"` and `user = 1000`.
pub(crate) fn scalar_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    struct Scalar;

    impl de::Visitor<'_> for Scalar {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a whole number, or a string in quotes")
        }

        fn visit_str<E>(self, text: &str) -> Result<String, E> {
            Ok(text.to_owned())
        }

        fn visit_i64<E>(self, number: i64) -> Result<String, E> {
            Ok(number.to_string())
        }

        fn visit_u64<E>(self, number: u64) -> Result<String, E> {
            Ok(number.to_string())
        }
    }

    deserializer.deserialize_any(Scalar)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_the_usual_spellings() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            (" 512 m ", 512 << 20),
            ("2Gi", 2 << 30),
            ("1.5G", 3 << 29),
            ("1.5GB", 1_500_000_000),
            ("4096", 4096),
            ("7b", 7),
        ] {
            assert_eq!(text.parse::<ByteSize>().unwrap().as_u64(), bytes, "{text}");
        }
    }

    #[test]
    fn malformed_sizes_are_named() {
        for text in [
            "",
            "MiB",
            "-1G",
            "1,5G",
            "1.2.3G",
            "12 parsecs",
            "1.5",
            "99999999999T",
            "1é",
        ] {
            let error = text.parse::<ByteSize>().unwrap_err();
            assert_eq!(error.message(), format!("`{text}` is not a size"));
        }
    }

    #[test]
    fn sizes_print_exactly() {
        for (size, text) in [
            (ByteSize::gib(2), "2GiB"),
            (ByteSize::mib(1536), "1536MiB"),
            (ByteSize::bytes(3_000_000_000), "3GB"),
            (ByteSize::bytes(0), "0B"),
        ] {
            assert_eq!(size.to_string(), text);
            assert_eq!(text.parse::<ByteSize>().unwrap(), size);
        }
    }

    #[test]
    fn durations_need_a_unit_and_m_is_minutes() {
        assert_eq!(parse_duration("10M").unwrap(), Duration::from_secs(600));
        assert_eq!(parse_duration("1.5s").unwrap(), Duration::from_millis(1500));
        assert!(parse_duration("30").is_err());
    }
}
