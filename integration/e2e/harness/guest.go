package harness

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const guestCommandPort = "2323"

var (
	//go:embed initramfs.sh
	initramfsScript string
	//go:embed guest-init.sh
	guestInitScript string
)

// GuestSpec says what a guest is made of.
type GuestSpec struct {
	// Modules are all that the kernel can load, with what they depend on.
	Modules []string
	// Iptables is the variant behind the plain command names: "legacy" or "nft".
	Iptables string
	// Programs are copied from the machine, beside the usual ones.
	Programs []string
	// Files are copied from the checkout, to the same path under /checkout.
	Files []string
}

// Guest is Debian's kernel under qemu's software emulation, with busybox,
// iptables, nft, ip and socat. The reference plugins, ip-masq and old-kernel are
// in /opt/cni/bin.
type Guest struct {
	Machine

	outside *Outside
}

// NewGuest boots a guest on the segment.
func (o *Outside) NewGuest(name string, spec GuestSpec) *Guest {
	GinkgoHelper()
	// qemu runs on a throwaway host, which gives the guest its link and addresses.
	host := o.NewHost(name)
	host.InstallPlugin()
	host.Run("install", ProjectPath("bin/old-kernel"), "/opt/cni/bin/")
	kernel := ProjectPath(".cache/kernel")
	host.WriteFile("/run/guest/init", guestInitScript)
	for _, file := range spec.Files {
		host.Run("install", "-D", ProjectPath(file), "/run/guest/checkout/"+file)
	}
	host.Sh(initramfsScript, append([]string{"/run/guest", kernel, spec.Iptables, strings.Join(spec.Programs, " "), "virtio_pci", "virtio_net"}, spec.Modules...)...)
	host.Sh(`ip address flush dev $1
		ip tuntap add guest mode tap
		ip link add wire up type bridge mcast_snooping 0
		ip link set guest up master wire
		ip link set $1 master wire`, Uplink)

	// The kernel hands the words that it does not know to init, as its environment.
	cmdline := fmt.Sprintf("console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests addr=%s addr6=%s gateway=%s gateway6=%s port=%s",
		host.Addr, host.Addr6, Gateway, Gateway6, guestCommandPort)
	qemu := host.Start("console", "qemu-system-x86_64", "-accel", "tcg", "-m", "1024", "-nodefaults", "-no-reboot",
		"-display", "none", "-serial", "stdio",
		"-netdev", "tap,id=uplink,ifname=guest,script=no,downscript=no", "-device", "virtio-net-pci,netdev=uplink,romfile=",
		"-kernel", kernel+"/vmlinuz", "-initrd", "/run/guest.cpio", "-append", cmdline)

	g := &Guest{Machine: host.Machine, outside: o}
	g.Machine.execute = g.execute
	Eventually(func() (string, error) {
		if !qemu.Running() {
			return "", StopTrying("the guest did not boot")
		}
		return g.Try("echo", "up")
	}, "3m", "200ms").Should(Equal("up"))
	return g
}

// execute speaks to the command server of guest-init.sh.
func (g *Guest) execute(input string, argv []string) (stdout, stderr string, err error) {
	conn, err := g.outside.DialContext(context.Background(), "tcp", net.JoinHostPort(g.Addr, guestCommandPort))
	if err != nil {
		return "", "", err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(commandTimeout)); err != nil {
		return "", "", err
	}
	if _, err := fmt.Fprintf(conn, "printf %%s %s | env %s\n", shellWords(input), shellWords(argv...)); err != nil {
		return "", "", err
	}
	if err := conn.(*net.TCPConn).CloseWrite(); err != nil {
		return "", "", err
	}
	reply, err := io.ReadAll(conn)
	if err != nil {
		return "", "", err
	}
	parts := strings.SplitN(string(reply), "\x00", 3)
	if len(parts) != 3 {
		return "", "", fmt.Errorf("the reply was cut short: %q", reply)
	}
	if status := parts[0]; status != "0" {
		err = fmt.Errorf("exit status %s", status)
	}
	return parts[1], parts[2], err
}

func shellWords(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
