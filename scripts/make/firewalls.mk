# The firewalls that the e2e specs run beside gateways. They are unpacked and not
# installed, so that they can start nowhere but in a throwaway host.
FIREWALL_PACKAGES = firewalld python3-firewall python3-nftables python3-dbus python3-gi gir1.2-glib-2.0 libgirepository-1.0-1 ufw

e2e: .cache/firewalls/usr/sbin/firewalld

.cache/firewalls/usr/sbin/firewalld:
	scripts/need-packages /usr/bin/python3:python3 dbus-daemon:dbus-daemon gio:libglib2.0-bin
	scripts/unpack-packages .cache/firewalls $(FIREWALL_PACKAGES)
