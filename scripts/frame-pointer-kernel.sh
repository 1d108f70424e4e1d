#!/bin/sh
# Builds a small guest kernel that has frame pointers and no ORC, as Ubuntu's has, into tallyvm's
# cache. Debian offers no such kernel. It does nothing if the kernel is there.
#
#   frame-pointer-kernel.sh [MAKE-OPTION...]
#
# It needs bc, bison, flex, libelf-dev and pahole.
set -eu

package=linux-source-6.12
# On top of tinyconfig: the machine, our init, an ordinary program, and the profiler.
options="64BIT SMP ACPI PCI PCI_MSI HYPERVISOR_GUEST PARAVIRT KVM_GUEST HIGH_RES_TIMERS
    PRINTK TTY SERIAL_8250 SERIAL_8250_CONSOLE
    VIRTIO_MENU VIRTIO_PCI VIRTIO_CONSOLE FUSE_FS VIRTIO_FS OVERLAY_FS
    BLK_DEV_INITRD DEVTMPFS PROC_FS PROC_SYSCTL SYSFS SHMEM TMPFS TMPFS_XATTR UNIX98_PTYS
    NET UNIX INET
    BINFMT_ELF BINFMT_SCRIPT MULTIUSER FUTEX POSIX_TIMERS FILE_LOCKING ADVISE_SYSCALLS
    KALLSYMS KALLSYMS_ALL BPF_SYSCALL DEBUG_KERNEL DEBUG_INFO_DWARF4 DEBUG_INFO_BTF
    UNWINDER_FRAME_POINTER"
unwanted="UNWINDER_GUESS DEBUG_INFO_NONE VT INPUT WIRELESS ETHTOOL_NETLINK PTP_1588_CLOCK
    IPV6 INET_DIAG FUSE_PASSTHROUGH ACPI_AC ACPI_BATTERY ACPI_BUTTON ACPI_FAN ACPI_PROCESSOR THERMAL"

folder=${XDG_CACHE_HOME:-$HOME/.cache}/tallyvm/frame-pointers
recipe=$(echo "$package $options $unwanted" | sha256sum)
[ "$(cat "$folder/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

echo "building a kernel with frame pointers, once" >&2
rm -rf "$folder"
mkdir -p "$folder/work"
cd "$folder/work"

apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package"
dpkg --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" | tar -xJ --strip-components 1

# What an outer make passes down is not meant for kbuild.
unset MAKEFLAGS MAKELEVEL
make -s tinyconfig >/dev/null
for option in $options; do
    scripts/config --enable "$option"
done
for option in $unwanted; do
    scripts/config --disable "$option"
done
make -s olddefconfig
for option in $options; do
    grep -qx "CONFIG_$option=y" .config || { echo "$0: kconfig has dropped $option" >&2; exit 1; }
done

make -s "$@" vmlinux
strip -o ../vmlinux vmlinux
echo "$recipe" > ../recipe
rm -rf "$folder/work"
