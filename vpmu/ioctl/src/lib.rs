//! The calling convention of the guest's module and the host's: each ioctl takes one flat struct,
//! which starts with its own size.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What every argument and message starts with.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    /// Of the whole, in bytes.
    pub size: u32,
    /// An argument's flags, or a message's kind.
    pub tag: u32,
}

/// What follows the head of an argument.
///
/// # Safety
///
/// The call must touch no memory but the head and this struct, so that holds no pointer.
#[allow(unsafe_code)]
pub unsafe trait Argument: FromBytes + IntoBytes {
    /// The ioctl's request number.
    const CALL: u32;
}

/// Defines each `Name = REQUEST { field: Type, ... }` as an [`Argument`].
#[macro_export]
macro_rules! arguments {
    ($($name:ident = $call:literal { $($field:ident: $kind:ty),+ })+) => {$(
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[repr(C)]
        pub(crate) struct $name {
            $(pub(crate) $field: $kind),+
        }

        #[allow(unsafe_code)]
        // SAFETY: both modules copy `size` bytes at most, and follow no pointer.
        unsafe impl $crate::Argument for $name {
            const CALL: u32 = $call;
        }
    )+};
}

/// Makes a call with an argument of zeros that `fill` has changed, and returns the reply.
#[allow(unsafe_code)]
pub fn call<A: Argument>(device: impl AsFd, fill: impl FnOnce(&mut A)) -> io::Result<A> {
    #[repr(C)]
    struct Whole<A>(Head, A);
    let size = size_of::<Whole<A>>() as u32;
    let mut whole = Whole(Head { size, tag: 0 }, A::new_zeroed());
    fill(&mut whole.1);
    // SAFETY: `Argument` promises what the call touches, and any bytes make a valid `A`.
    match unsafe { libc::ioctl(device.as_fd().as_raw_fd(), A::CALL as _, &raw mut whole) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(whole.1),
    }
}
