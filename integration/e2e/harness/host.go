package harness

import (
	"bufio"
	"context"
	_ "embed"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/containernetworking/plugins/pkg/ns"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/gbytes"
)

// Uplink is the name of a host's link to the outside.
const Uplink = "up0"

//go:embed boot.sh
var bootScript string

// Host is a throwaway machine. It sees the real machine's files, but what it
// writes in /etc, /opt, /run, /usr and /var is its own.
type Host struct {
	Machine

	outside *Outside
	number  int
	disk    string
	cgroups []cgroup
	boots   int
	first   *exec.Cmd // the host's PID 1; nil while the host is off
	power   io.Closer // the host runs until this is closed
}

// NewHost boots a host on the segment, with the reference plugins in
// /opt/cni/bin and an empty /etc/cni/net.d.
func (o *Outside) NewHost(name string) *Host {
	GinkgoHelper()
	disk, err := os.MkdirTemp("", "ip-masq-e2e-")
	Expect(err).NotTo(HaveOccurred())
	DeferCleanup(os.RemoveAll, disk)

	number := 10 + o.hosts
	o.hosts++
	h := &Host{
		outside: o,
		number:  number,
		disk:    disk,
		cgroups: makeCgroups(filepath.Base(disk)),
	}
	h.Machine = Machine{
		Name:    name,
		Addr:    fmt.Sprintf("192.0.2.%d", number),
		Addr6:   fmt.Sprintf("2001:db8::%d", number),
		execute: h.execute,
	}
	DeferCleanup(func() {
		h.powerOff()
		if CurrentSpecReport().Failed() {
			h.reportLogs()
		}
	})
	h.boot()
	h.Sh(`mkdir -p /etc/cni/net.d /opt/cni/bin && cp "$1"/* /opt/cni/bin`, ProjectPath("bin/plugins"))
	return h
}

// InstallPlugin copies the built ip-masq to /opt/cni/bin.
func (h *Host) InstallPlugin() {
	GinkgoHelper()
	h.Run("install", ProjectPath("bin/ip-masq"), "/opt/cni/bin/")
}

// Reboot cuts the power and boots again with a new boot ID. Processes, /run,
// links and firewall rules are lost; files stay. No daemon is started again.
func (h *Host) Reboot() {
	GinkgoHelper()
	h.powerOff()
	h.boot()
}

// DialContext connects from the host's network namespace to a literal
// address. It fits http.Transport.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = ns.WithNetNSPath("/proc/"+h.pid()+"/ns/net", func(ns.NetNS) error {
		conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

func (h *Host) pid() string { return strconv.Itoa(h.first.Process.Pid) }

func (h *Host) boot() {
	GinkgoHelper()
	h.boots++
	var roots []string
	for _, group := range h.cgroups {
		roots = append(roots, group.dir)
	}
	// A cgroup namespace is rooted where its maker stands, so it comes last.
	first := inCgroups(context.Background(), roots,
		"unshare", "--cgroup", "--mount", "--propagation", "private",
		"sh", "-c", bootScript, "boot.sh", h.disk, h.Name, strconv.Itoa(h.boots))
	first.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
		Setsid:     true,
	}
	complaints := gbytes.NewBuffer()
	first.Stderr = complaints
	power, err := first.StdinPipe()
	Expect(err).NotTo(HaveOccurred())
	console, err := first.StdoutPipe()
	Expect(err).NotTo(HaveOccurred())
	Expect(first.Start()).To(Succeed())
	h.first, h.power = first, power

	if line, _ := bufio.NewReader(console).ReadString('\n'); line != "ready\n" {
		h.powerOff()
		Fail(fmt.Sprintf("host %s did not boot: %s%s", h.Name, line, complaints.Contents()))
	}
	h.plugIn()
}

func (h *Host) plugIn() {
	GinkgoHelper()
	// The kernel removes the last boot's link in its own time, so the name is
	// new. The MAC address is not, which keeps the neighbours' caches right.
	port := fmt.Sprintf("host%d-%d", h.number, h.boots)
	h.outside.Run("ip", "link", "add", port, "up", "master", segmentBridge, "type", "veth",
		"peer", "name", Uplink, "address", fmt.Sprintf("02:00:00:00:00:%02x", h.number), "netns", h.pid())
	h.Sh(`echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
		echo 0 >/proc/sys/net/ipv6/conf/$1/accept_dad
		ip link set lo up
		ip link set $1 up
		ip address add $2/24 dev $1
		ip address add $3/64 dev $1 nodad
		ip route add default via $4
		ip route add default via $5`, Uplink, h.Addr, h.Addr6, Gateway, Gateway6)
}

// powerOff ends PID 1, whereupon the kernel kills the rest of its namespace.
func (h *Host) powerOff() {
	if h.first == nil {
		return
	}
	_ = h.power.Close()
	_ = h.first.Wait() // its exit status says nothing about the spec
	h.first = nil
}
