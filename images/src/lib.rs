//! Guest kernels, the initramfs and its init, and the lab.
