#!/bin/sh
# Makes a Debian 12 with systemd and perf, as a folder, as FOLDER.img, and with a GPT as FOLDER.qcow2.
# It needs root. Root is logged in on its console. A card on `--net user` asks DHCP for its
# address, and any other has 192.0.2.2.
#
#   debian-root.sh FOLDER
set -eu
PATH=$PATH:/usr/sbin:/sbin

root=$1
mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Codename: bookworm' 'Identifier: Packages' | head -n 1)
# Logind, which heeds the power button, needs dbus.
debootstrap --variant=minbase --include=systemd-sysv,udev,dbus,kmod,linux-perf,linux-image-cloud-amd64 \
    bookworm "$root" ${mirror:+"$mirror"} >/dev/null
rm -r "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/*

units=$root/etc/systemd/system
mkdir -p "$units/serial-getty@ttyS0.service.d"
printf '%s\n' '[Service]' 'ExecStart=' 'ExecStart=-/sbin/agetty --autologin root %I dumb' \
    >"$units/serial-getty@ttyS0.service.d/autologin.conf"
printf '%s\n' '[Match]' 'Type=ether' '[Network]' 'Address=192.0.2.2/24' \
    >"$root/etc/systemd/network/card.network"
printf '%s\n' '[Match]' 'MACAddress=02:00:0a:00:02:0f' '[Network]' 'DHCP=ipv4' \
    >"$root/etc/systemd/network/0-user.network"
echo debian >"$root/etc/hostname"
chroot "$root" systemctl --quiet enable systemd-networkd
chroot "$root" systemctl --quiet mask getty@tty1 getty-static apt-daily.timer apt-daily-upgrade.timer

truncate -s 1026M "$root.gpt"
printf '%s\n' 'label: gpt' ',1G' | sfdisk -q "$root.gpt"
mkfs.ext4 -qF -d "$root" -E offset=1048576 "$root.gpt" 1G >/dev/null
qemu-img convert -f raw -O qcow2 "$root.gpt" "$root.qcow2"
chmod a+r "$root.qcow2"
rm "$root.gpt"

mkfs.ext4 -q -d "$root" "$root.partial" 1G >/dev/null
chmod a+r "$root.partial"
mv "$root.partial" "$root.img"
