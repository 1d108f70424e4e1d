//! ORC tables, which say where each instruction's caller is (Documentation/arch/x86/orc-unwinder.rst).

use crate::reader::array_at;

pub(super) const IP_SIZE: usize = 4;
pub(super) const ENTRY_SIZE: usize = 6;

/// What an address is reckoned from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    Undefined,
    CallersSp,
    Dx,
    Di,
    Bp,
    Sp,
    R10,
    R13,
    BpIndirect,
    SpIndirect,
}

/// What lies at the frame's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The caller's stack, with the return address just below.
    Call,
    /// A whole `struct pt_regs`.
    Registers,
    /// Only what the CPU pushes for an interrupt.
    InterruptFrame,
    /// Nothing that can be followed.
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rule {
    pub(super) kind: Kind,
    pub(super) frame: (Base, i16),
    pub(super) saved_bp: (Base, i16),
}

impl Rule {
    /// For code that has no rules: a kernel built with frame pointers, or code made at run time.
    pub(super) const FRAME_POINTER: Self = Self {
        kind: Kind::Call,
        frame: (Base::Bp, 16),
        saved_bp: (Base::CallersSp, -16),
    };
}

/// How a kernel numbers the kinds and the bases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Numbering {
    Original,
    /// Since Linux 6.4.
    NewKinds,
    /// Since Linux 7.1, which keeps the new kinds.
    NewBases,
}

impl Numbering {
    /// Goes by the entries, since distributions backport. Most are of calls, with a frame at SP.
    pub(super) fn of(entries: &[u8]) -> Self {
        let votes = |numbering: &Self| {
            let sample = entries.chunks_exact(ENTRY_SIZE).step_by(97);
            let is_usual = |entry: &&[u8]| {
                (numbering.base(entry[4]), numbering.kind(entry[5])) == (Base::Sp, Kind::Call)
            };
            sample.filter(is_usual).count()
        };
        let all = [Self::Original, Self::NewBases, Self::NewKinds];
        all.into_iter().max_by_key(votes).unwrap_or(Self::NewKinds)
    }

    fn kind(self, bits: u8) -> Kind {
        let kinds = [Kind::Call, Kind::Registers, Kind::InterruptFrame];
        let index = match self {
            Self::Original => bits & 3,
            Self::NewKinds | Self::NewBases => (bits & 7).wrapping_sub(2),
        };
        kinds.get(usize::from(index)).copied().unwrap_or(Kind::End)
    }

    fn base(self, bits: u8) -> Base {
        use Base::*;
        let bases: &[_] = match self {
            Self::Original | Self::NewKinds => &[
                Undefined, CallersSp, Dx, Di, Bp, Sp, R10, R13, BpIndirect, SpIndirect,
            ],
            // The second is AX, which a sample does not have.
            Self::NewBases => &[
                Undefined, Undefined, Dx, Sp, Bp, Di, R10, R13, CallersSp, SpIndirect, BpIndirect,
            ],
        };
        let base = bases.get(usize::from(bits & 0xf));
        base.copied().unwrap_or(Undefined)
    }
}

/// A copy of the tables of the kernel or of one module.
pub(super) struct Orc {
    /// Where the guest has `ips`. Each is relative to its own address.
    pub(super) ips_address: u64,
    pub(super) ips: Vec<u8>,
    pub(super) entries: Vec<u8>,
    pub(super) numbering: Numbering,
}

impl Orc {
    pub(super) fn rule(&self, ip: u64) -> Option<Rule> {
        let (mut low, mut high) = (0, self.ips.len() / IP_SIZE);
        while low < high {
            let middle = low.midpoint(high);
            let relative = i32::from_le_bytes(array_at(&self.ips, middle * IP_SIZE)?);
            let place = self.ips_address.wrapping_add((middle * IP_SIZE) as u64);
            match place.wrapping_add_signed(relative.into()) <= ip {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        let [a, b, c, d, bases, kind] = array_at(&self.entries, low.checked_sub(1)? * ENTRY_SIZE)?;
        Some(Rule {
            kind: self.numbering.kind(kind),
            frame: (self.numbering.base(bases), i16::from_le_bytes([a, b])),
            saved_bp: (self.numbering.base(bases >> 4), i16::from_le_bytes([c, d])),
        })
    }
}
