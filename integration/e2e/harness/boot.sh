#!/bin/sh
# Usage: boot.sh DISK HOSTNAME BOOT_NUMBER
# The first process of a throwaway host. DISK keeps what survives a reboot.
set -eu
disk=$1 name=$2 boot=$3
[ $$ = 1 ] || { echo "boot.sh must be the first process of new namespaces" >&2; exit 1; }

read_only() {
	[ ! -e "$1" ] || mount --bind -o ro "$1" "$1"
}

hierarchies=$(awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" { print $2, $3, $4 }' /proc/mounts)
umount -l /proc
mount -t proc proc /proc
umount -l /sys
mount -t sysfs sysfs /sys

# Mounted afresh, each hierarchy starts at the host's own group.
[ "${hierarchies%% *}" = /sys/fs/cgroup ] || mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while read -r dir type options; do
	mkdir -p "$dir"
	if [ "$type" = cgroup ]; then
		mount -t cgroup -o "$(echo "$options" | sed 's/,release_agent=[^,]*//')" cgroup "$dir"
		continue
	fi
	mount -t cgroup2 cgroup2 "$dir"
	echo 1 >"$dir/init/cgroup.procs"
done <<END
$hierarchies
END

# Only net.* belongs to the host. The other settings are the machine's.
for dir in /proc/sys/* /sys/module /sys/kernel; do
	[ "$dir" = /proc/sys/net ] || read_only "$dir"
done

mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
for dir in /etc /opt /usr /var; do
	mkdir -p "$disk/upper$dir" "$disk/work$dir"
	mount -t overlay overlay -o "lowerdir=$dir,upperdir=$disk/upper$dir,workdir=$disk/work$dir" "$dir"
done

# These start empty whatever the machine keeps there. They are also no
# overlays, on which runtimes could not put their own.
for dir in /etc/cni /etc/containerd /etc/kubernetes /opt/cni /var/home \
	/var/lib/cni /var/lib/containerd /var/lib/containers /var/lib/kubelet /var/lib/nomad; do
	mkdir -p "$disk/plain$dir" "$dir"
	mount --bind "$disk/plain$dir" "$dir"
done

# The first boot keeps the machine's ID, which is the one that a container
# reads in its own /proc.
if [ "$boot" -gt 1 ]; then
	cat /proc/sys/kernel/random/uuid >/run/boot_id
	mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
fi

mount --make-rshared /
hostname "$name"
printf '127.0.0.1 localhost %s\n::1 localhost\n' "$name" >/run/hosts
: >/run/resolv.conf
cp --remove-destination /run/hosts /run/resolv.conf /etc/

echo ready
# cat, and the host with it, ends when the test process closes the pipe or dies.
exec catatonit -- cat
