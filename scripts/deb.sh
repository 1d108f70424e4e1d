#!/bin/sh
# Packs a built tallyvm for Debian, and prints the package's path.
#
#   deb.sh BINARY FOLDER
set -eu
umask 022

binary=$(realpath "$1")
folder=$(realpath "$2")
cd "$(dirname "$0")/.."
version=$("$binary" --version | cut -d ' ' -f 2)
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
doc=$root/usr/share/doc/tallyvm

install -D -s "$binary" "$root/usr/bin/tallyvm"
"$binary" manuals "$root/usr/share"
gzip -9n "$root"/usr/share/man/man1/*
install -D -m 644 -t "$root/lib/systemd/system" dist/*.service
install -D -m 644 -t "$root/lib/udev/rules.d" host-kmod/60-vpmu-host.rules
install -D -m 644 -t "$root/usr/include/linux" ./*-kmod/include/uapi/linux/*.h
install -D -m 644 -t "$doc/docs" docs/*
install -m 644 -t "$doc" README.md dist/copyright
for side in guest host; do
    (cd $side-kmod && find . -type f \( -name '*.[ch]' -o -name Kbuild -o -name Makefile -o -name dkms.conf \) \
        ! -name '*.mod.c' -exec install -D -m 644 {} "$root/usr/src/tallyvm-$side-$version/{}" \;)
done

install -D -t "$root/DEBIAN" dist/postinst dist/prerm
glibc=$(objdump -T "$binary" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)
sed "s/@VERSION@/$version/; s/@GLIBC@/${glibc#GLIBC_}/; s/@SIZE@/$(du -sk "$root" | cut -f 1)/" \
    dist/control >"$root/DEBIAN/control"
sed -i "s/@VERSION@/$version/" "$root/DEBIAN/prerm"
package=$folder/tallyvm_${version}_amd64.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
