//! The tallyvm command.

fn main() {}
