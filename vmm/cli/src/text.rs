//! Makes text from a guest, or from another user, safe to show on a terminal.

use std::fmt::Write;

/// Whether a terminal might do anything with it but show it. Beyond ASCII that includes the C1
/// controls and the marks that reorder a line, and nothing that we show needs more than ASCII.
fn is_suspect(c: char) -> bool {
    !matches!(c, ' '..='~')
}

/// `text` with every suspect character spelled out, as in `\u{1b}`.
pub(crate) fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => safe.push(' '),
            c if is_suspect(c) => safe.extend(c.escape_default()),
            c => safe.push(c),
        }
    }
    safe
}

/// Indented JSON in plain ASCII, with a final newline.
pub(crate) fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let mut safe = String::new();
    // serde_json escapes only the C0 controls. The rest can occur in strings alone.
    for c in serde_json::to_string_pretty(value)?.chars() {
        if c == '\n' || !is_suspect(c) {
            safe.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(safe, "\\u{unit:04x}");
        }
    }
    Ok(safe + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\n\u{9b}\u{202e}\u{1f980}\x7f";

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(
            inert(HOSTILE),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}\u{1f980}\u{7f}"
        );
    }

    #[test]
    fn json_is_inert_and_means_the_same() {
        let encoded = json(&HOSTILE).unwrap();
        assert!(!encoded.trim_end().contains(is_suspect));
        assert_eq!(serde_json::from_str::<String>(&encoded).unwrap(), HOSTILE);
    }
}
