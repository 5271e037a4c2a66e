#!/bin/sh
# A guest's init. It joins the segment, then runs each script that is sent to
# its port, and replies with status, stdout and stderr, parted by NULs.
# shellcheck disable=SC2154 # the addresses come from the kernel's command line
export PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/opt/cni/bin

if [ "${1:-}" = serve ]; then
	files=/tmp/command.$$
	cat >$files.sh
	sh $files.sh >$files.out 2>$files.err </dev/null
	printf '%s\0' $?
	cat $files.out /etc/nul $files.err
	exec rm $files.*
fi

set -eu
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /run
printf '\0' >/etc/nul
modprobe -a virtio_pci virtio_net
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad

# busybox's shell would prefer its own ip.
/usr/sbin/ip -batch - <<END
link set lo up
link set eth0 name up0
link set up0 up
address add $addr/24 dev up0
address add $addr6/64 dev up0 nodad
route add default via $gateway
route add ::/0 via $gateway6
END
nc -ll -p "$port" -e /init serve &
wait
