//! Makes text from a guest, or from another user, safe to show on a terminal.

/// Whether a terminal might do anything with it but show it. Beyond ASCII that includes the C1
/// controls and the marks that reorder a line, and nothing that we show needs more than ASCII.
pub fn is_suspect(c: char) -> bool {
    !matches!(c, ' '..='~')
}

/// `text` with every suspect character spelled out, as in `\u{1b}`.
pub fn inert(text: &str) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(
            inert("a\x1b[2J\r\n\u{9b}\u{202e}\u{1f980}\x7f"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}\u{1f980}\u{7f}"
        );
    }
}
