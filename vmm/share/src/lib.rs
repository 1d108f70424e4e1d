//! Serves host folders to a guest over virtio-fs.
