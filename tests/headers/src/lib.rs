//! Holds Rust's structs and constants against a C header's, by having the C compiler assert them.

use std::io::Write;
use std::process::{Command, Stdio};

/// A header, and what is expected of it.
pub struct Header(String);

impl Header {
    /// The header at this path from the workspace's root.
    pub fn new(path: &str) -> Self {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
        Self(format!("#include <stddef.h>\n#include \"{root}/{path}\"\n"))
    }

    /// Expects a C expression to have this value.
    pub fn expect(&mut self, expression: &str, value: u64) {
        self.0 += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
    }

    /// Panics unless all is as expected.
    pub fn check(self) {
        let mut command = Command::new("cc");
        command
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped());
        let mut compiler = command.spawn().expect("cannot run cc");
        let input = compiler.stdin.as_mut().expect("it is piped");
        input.write_all(self.0.as_bytes()).expect("cc reads it all");
        assert!(compiler.wait().is_ok_and(|status| status.success()));
    }
}

/// Expects a C struct to have a Rust one's size and offsets. With `after Head`, the C struct starts
/// with a `Head` that the Rust one leaves out.
#[macro_export]
macro_rules! layout {
    ($header:ident, $rust:ty = $c:literal $(after $head:ty)?: $($field:ident),+) => {{
        let start = [$(size_of::<$head>())?].iter().sum::<usize>();
        let size = start + size_of::<$rust>();
        $header.expect(concat!("sizeof(struct ", $c, ")"), size as u64);
        $(
            let offset = start + std::mem::offset_of!($rust, $field);
            let place = concat!("offsetof(struct ", $c, ", ", stringify!($field), ")");
            $header.expect(place, offset as u64);
        )+
    }};
}
