//! How messages go over the control socket and the broker's: two little-endian `u32`s, the
//! protocol's version and the body's size, and then the body.

/// The start of a message.
pub type Header = [[u8; 4]; 2];

/// Why a header is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadHeader {
    /// It has this other version.
    Version(u32),
    /// Its body has this size, which is past the limit.
    TooLarge(usize),
}

/// A whole message.
pub fn frame(version: u32, body: &[u8]) -> Vec<u8> {
    let header = [version, body.len() as u32].map(u32::to_le_bytes);
    [header.as_flattened(), body].concat()
}

/// The size of the body that follows this header.
pub fn body_size(header: Header, version: u32, limit: usize) -> Result<usize, BadHeader> {
    match header.map(u32::from_le_bytes) {
        [other, _] if other != version => Err(BadHeader::Version(other)),
        [_, size] if size as usize > limit => Err(BadHeader::TooLarge(size as usize)),
        [_, size] => Ok(size as usize),
    }
}
