#!/bin/sh
# Usage: initramfs.sh ROOT KERNEL_DIR legacy|nft 'PROGRAM...' MODULE...
# Fills ROOT, which already holds init, from this host and packs it as ROOT.cpio.
set -eu
root=$1 kernel=$2 variant=$3 extra=$4
shift 4

cd "$root"
chmod +x init
mkdir -p dev etc opt/cni proc run sys tmp usr/bin usr/lib usr/lib64 usr/sbin var/lib var/tmp
ln -s usr/bin usr/lib usr/lib64 usr/sbin .
ln -s /run var/run
cp -r /opt/cni/bin opt/cni/
cp /etc/protocols etc/ 2>/dev/null || true

cp "$(command -v busybox)" usr/bin/
for applet in $(busybox --list); do
	[ -e "usr/bin/$applet" ] || ln -s busybox "usr/bin/$applet"
done
ln -s ../bin/busybox usr/sbin/modprobe

programs=$(for program in ip nft socat xtables-legacy-multi xtables-nft-multi $extra; do command -v "$program"; done)
extensions=$(echo /usr/lib/*/xtables/*.so)
# shellcheck disable=SC2086 # lists of paths
{
	cp $programs usr/sbin/
	libraries=$(ldd $programs $extensions | awk '/^\t/ { for (i = 1; i <= NF; i++) if ($i ~ /^\//) print $i }' | sort -u)
	cp --dereference --parents $extensions $libraries .
}
for tool in iptables ip6tables; do
	for job in '' -restore -save; do
		ln -s "xtables-$variant-multi" "usr/sbin/$tool$job"
		ln -s xtables-legacy-multi "usr/sbin/$tool-legacy$job"
		ln -s xtables-nft-multi "usr/sbin/$tool-nft$job"
	done
done

version=$(ls "$kernel/lib/modules")
modules=lib/modules/$version
mkdir -p "$modules"
needed=$(modprobe --dirname "$kernel" --set-version "$version" --all --show-depends "$@")
echo "$needed" | while read -r action file _; do
	[ "$action" != insmod ] || cp "$file" "$modules/"
done
cp "$kernel/$modules/modules.order" "$kernel/$modules"/modules.builtin* "$modules/"
depmod --basedir . "$version"

find . | cpio --create --format=newc --quiet >"$root.cpio"
