# keepalived moves a floating address in the e2e specs. It is unpacked and not installed, so that
# it can start nowhere but in a throwaway host. The other packages bring its libraries.
e2e: .cache/keepalived/usr/sbin/keepalived

.cache/keepalived/usr/sbin/keepalived:
	scripts/need-packages snmpget:snmp genl-ctrl-list:libnl-utils gio:libglib2.0-bin
	scripts/unpack-packages .cache/keepalived keepalived
