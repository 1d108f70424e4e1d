//! Makes text from a guest, or from another user, safe to show on a terminal.

use std::fmt::Write;

pub(crate) use vpmu_profile::inert;
use vpmu_profile::is_suspect;

/// Indented JSON in plain ASCII, with a final newline.
pub(crate) fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(value).map(in_ascii)
}

/// The same on one line.
pub(crate) fn json_line(value: &impl serde::Serialize) -> serde_json::Result<String> {
    serde_json::to_string(value).map(in_ascii)
}

fn in_ascii(json: String) -> String {
    let mut safe = String::new();
    // serde_json escapes only the C0 controls. The rest can occur in strings alone.
    for c in json.chars() {
        if c == '\n' || !is_suspect(c) {
            safe.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(safe, "\\u{unit:04x}");
        }
    }
    safe + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\n\u{9b}\u{202e}\u{1f980}\x7f";

    #[test]
    fn json_is_inert_and_means_the_same() {
        let encoded = json(&HOSTILE).unwrap();
        assert!(!encoded.trim_end().contains(is_suspect));
        assert_eq!(serde_json::from_str::<String>(&encoded).unwrap(), HOSTILE);
    }
}
