//! Sizes and times, as people type and read them.

use std::time::Duration;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// Splits `1.5m` into 1.5 and `m`. Unlike a bare `f64::from_str`, it takes no sign or exponent.
fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text.strip_suffix(unit)?.parse().ok()?;
    Some((number, unit.trim_start()))
}

/// Parses a memory size into bytes, rounded up to whole MiB. Every unit is a power of 1024.
pub(crate) fn parse_size(text: &str) -> Result<u64, &'static str> {
    const SYNTAX: &str = "a size is a number and a unit (K, M, G or T), as in 512M or 1.5G";
    let (number, unit) = number_and_unit(text).ok_or(SYNTAX)?;
    let scale: u64 = match unit.to_ascii_lowercase().as_str() {
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err(SYNTAX),
    };
    match (number * scale as f64 / MIB as f64).ceil() as u64 {
        0 => Err("a size must be more than zero"),
        // x86-64 has 52 bits of physical address at most.
        mebibytes if mebibytes > 1 << 32 => Err("no machine has that much memory"),
        mebibytes => Ok(mebibytes * MIB),
    }
}

/// Parses a time. A bare number counts seconds.
pub(crate) fn parse_time(text: &str) -> Result<Duration, &'static str> {
    const SYNTAX: &str = "a time is a number and a unit (ms, s, m, h or d), as in 30s or 1.5m";
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    let (number, unit) = number_and_unit(text).ok_or(SYNTAX)?;
    let seconds = match unit {
        "ms" => number / 1000.0,
        "" | "s" | "sec" => number,
        "m" | "min" => number * 60.0,
        "h" => number * 3600.0,
        "d" => number * 86_400.0,
        _ => return Err(SYNTAX),
    };
    match seconds {
        ..0.001 => Err("a time must be at least 1ms"),
        CENTURY.. => Err("that is too long a time"),
        _ => Ok(Duration::from_secs_f64(seconds)),
    }
}

/// A whole number of MiB, in a form that [`parse_size`] reads back.
pub(crate) fn format_size(bytes: u64) -> String {
    match bytes % GIB {
        0 => format!("{}G", bytes / GIB),
        _ => format!("{}M", bytes / MIB),
    }
}

/// A time in its two largest units.
pub(crate) fn format_uptime(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{:02}s", seconds % 60),
        3600..86_400 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{days}d{:02}h", hours % 24),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes() {
        for text in ["1G", "1g", "1GB", "1GiB", "1 GiB", "1024M", "1048576k"] {
            assert_eq!(parse_size(text), Ok(GIB), "{text}");
        }
        assert_eq!(parse_size("1.5G"), Ok(1536 * MIB));
        assert_eq!(parse_size("0.1G"), Ok(103 * MIB));
        for bad in [
            "",
            "512",
            "G",
            "0M",
            "-1G",
            "1e3M",
            "1.2.3G",
            "1X",
            "99999999T",
        ] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn times() {
        for text in ["90", "90s", "1.5m", "1.5min", "90000ms", "0.025h"] {
            assert_eq!(parse_time(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for bad in ["", "0", "s", "-1", "1M", "1m30s", "inf", "nan", "9999999d"] {
            assert!(parse_time(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn uptimes() {
        let shown = [59, 61, 3660, 90_000].map(format_uptime);
        assert_eq!(shown, ["59s", "1m01s", "1h01m", "1d01h"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn sizes_survive_formatting(mebibytes in 1..1u64 << 32) {
            prop_assert_eq!(parse_size(&format_size(mebibytes * MIB)), Ok(mebibytes * MIB));
        }

        #[test]
        fn nothing_typed_panics(text in "[0-9.]{0,400} ?(ms|[kMgTsmhd]|\\PC{0,2})") {
            let _ = (parse_size(&text), parse_time(&text));
        }
    }
}
