//! Where a virtual PMU's counts come from.
