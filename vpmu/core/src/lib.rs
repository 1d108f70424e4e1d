//! A virtual PMU as a pure state machine.
