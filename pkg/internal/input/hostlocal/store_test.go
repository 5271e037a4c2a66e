package hostlocal

import (
	"io/fs"
	"net/netip"
	"os"
	"testing"

	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/disk"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
)

func TestTheStoreAgreesWithHostLocal(t *testing.T) {
	g, dir := NewWithT(t), t.TempDir()
	store, addr := IPAM{Type: Type, DataDir: dir}.Store("lan"), netip.MustParseAddr("fd01::7")
	g.Expect(store.Leases()).To(BeNil())

	theirs, err := disk.New("lan", dir)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(theirs.Reserve("web", "net1", addr.AsSlice(), "0")).To(BeTrue())
	g.Expect(store.Leases()).To(And(HaveLen(1), HaveKeyWithValue(addr, And(HaveField("ContainerID", "web"), HaveField("IfName", "net1")))))

	unlock, err := store.Lock()
	g.Expect(err).NotTo(HaveOccurred())
	rival, err := os.Open(dir + "/lan/lock")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(unix.Flock(int(rival.Fd()), unix.LOCK_EX|unix.LOCK_NB)).To(MatchError(unix.EWOULDBLOCK))
	g.Expect(store.Release(addr)).To(Succeed())
	unlock()
	g.Expect(unix.Flock(int(rival.Fd()), unix.LOCK_EX|unix.LOCK_NB)).To(Succeed())
	g.Expect(theirs.GetByID("web", "net1")).To(BeEmpty())
	g.Expect(store.Lease(addr)).Error().To(MatchError(fs.ErrNotExist))
}

func TestANameCannotLeadOutOfTheDataDir(t *testing.T) {
	g := NewWithT(t)
	g.Expect(UsualStores("../etc")).To(BeEmpty())
	g.Expect(IPAM{Type: Type}.Store("..")).To(BeEmpty())
	g.Expect(IPAM{Type: "dhcp"}.Store("lan")).To(BeEmpty())
}
