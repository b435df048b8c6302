//! Sizes and durations as people type and read them.

use std::fmt;
use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

/// Reads `16GiB`, `16 G`, `1.5g` or `512MB`. `GB` is decimal; `G`, `Gi` and `GiB` are binary.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || "expected a size such as 512MiB or 16GiB".to_owned();
    let (number, unit) = number_and_unit(text).ok_or_else(invalid)?;
    let scale = match unit.as_str() {
        // A bare `16` is far more often a forgotten unit than 16 bytes.
        "" if number > 0.0 && number < MIB as f64 => return Err(format!("add a unit, as in {number}GiB")),
        "" | "b" => 1,
        "k" | "ki" | "kib" => KIB,
        "m" | "mi" | "mib" => MIB,
        "g" | "gi" | "gib" => GIB,
        "t" | "ti" | "tib" => TIB,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(invalid()),
    };
    let bytes = number * scale as f64;
    if bytes > (16 * TIB) as f64 {
        return Err("the largest size is 16TiB".to_owned());
    }
    Ok(bytes.round() as u64)
}

/// Reads `500ms`, `30s`, `5m` or `1h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let invalid = || "expected a time such as 500ms, 30s or 5m".to_owned();
    let (number, unit) = number_and_unit(text).ok_or_else(invalid)?;
    let seconds = match unit.as_str() {
        "ms" => number / 1e3,
        "" | "s" | "sec" => number,
        "m" | "min" => number * 60.0,
        "h" => number * 3600.0,
        _ => return Err(invalid()),
    };
    if seconds > 7.0 * 24.0 * 3600.0 {
        return Err("the longest time is 168h".to_owned());
    }
    Ok(Duration::from_secs_f64(seconds))
}

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// Shows a byte count in binary units, without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            n if n >= GIB => write!(f, "{:.2} GiB", n as f64 / GIB as f64),
            n if n >= MIB => write!(f, "{:.0} MiB", n as f64 / MIB as f64),
            n if n >= KIB => write!(f, "{:.0} KiB", n as f64 / KIB as f64),
            n => write!(f, "{n} B"),
        }
    }
}

/// Decimal gigabytes a second, the unit that links are rated in.
pub fn gb_per_second(bytes: u64, seconds: f64) -> f64 {
    if seconds > 0.0 { bytes as f64 / seconds / 1e9 } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["16GiB", "16G", "16gi", " 16 GiB\r", "16384M", "17179869184"] {
            assert_eq!(parse_size(text), Ok(16 * GIB), "{text}");
        }
        assert_eq!(parse_size("1.5G"), Ok(1536 * MIB));
        assert_eq!(parse_size("2GB"), Ok(2_000_000_000));
        assert_eq!(parse_size("0"), Ok(0));
    }

    #[test]
    fn doubtful_sizes_are_errors() {
        for text in ["", "G", "-1G", "1,5G", "1.2.3G", "1e9", "16 gigs", "99999999999T", "NaN", "１６G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!(parse_size("16"), Err("add a unit, as in 16GiB".into()));
    }

    #[test]
    fn durations_take_units_or_seconds() {
        for text in ["90", "90s", "1.5m", "90000 ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "soon", "-1s", "5d", &"9".repeat(400)] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
