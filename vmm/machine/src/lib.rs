//! A KVM virtual machine with a virtual PMU.
