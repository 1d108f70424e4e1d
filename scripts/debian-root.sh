#!/bin/sh
# Makes a Debian 12 with systemd and perf, as a folder and as FOLDER.img. It needs root.
# Root is logged in on its console, and its first network card has the address 192.0.2.2.
#
#   debian-root.sh FOLDER
set -eu
PATH=$PATH:/usr/sbin:/sbin

root=$1
mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Codename: bookworm' 'Identifier: Packages' | head -n 1)
# Logind, which heeds the power button, needs dbus.
debootstrap --variant=minbase --include=systemd-sysv,udev,dbus,kmod,linux-perf \
    bookworm "$root" ${mirror:+"$mirror"} >/dev/null
rm -r "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/*

units=$root/etc/systemd/system
mkdir -p "$units/serial-getty@ttyS0.service.d"
printf '%s\n' '[Service]' 'ExecStart=' 'ExecStart=-/sbin/agetty --autologin root %I dumb' \
    >"$units/serial-getty@ttyS0.service.d/autologin.conf"
printf '%s\n' '[Match]' 'Type=ether' '[Network]' 'Address=192.0.2.2/24' \
    >"$root/etc/systemd/network/card.network"
echo debian >"$root/etc/hostname"
chroot "$root" systemctl --quiet enable systemd-networkd
chroot "$root" systemctl --quiet mask getty@tty1 getty-static apt-daily.timer apt-daily-upgrade.timer

mkfs.ext4 -q -d "$root" "$root.partial" 1G >/dev/null
chmod a+r "$root.partial"
mv "$root.partial" "$root.img"
