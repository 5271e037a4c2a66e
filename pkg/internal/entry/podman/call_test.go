package podman

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

const (
	frontInfo = `"front": {"driver": "bridge", "labels": {"ip-masq.interface": "wg0"}, "routes": [{"destination": "10.7.0.0/16"}],
		"subnets": [{"subnet": "10.89.0.0/24", "gateway": "10.89.0.1"}, {"subnet": "fd00:89::/64"}]}`
	frontPlace = `"static_ips": ["fd00:89::2", "10.89.0.2"], "interface_name": "eth0", "options": {"ip-masq.snat-to": "192.0.2.11"}`
)

func inputOf(networks, info string) []byte {
	return fmt.Appendf(nil, `{"container_id": "c1", "container_name": "web", "later": 1, "networks": %s, "network_info": {%s}}`, networks, info)
}

func TestBothFormsOfNetworksAreRead(t *testing.T) {
	for _, networks := range []string{`{"front": {` + frontPlace + `}}`, `[{"name": "front", ` + frontPlace + `}]`} {
		g := NewWithT(t)
		c, err := parseInput(inputOf(networks, frontInfo), "/run/netns/x")
		g.Expect(c.attachments, err).To(HaveLen(1))
		req, err := c.attachments[0].Request()
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(req.Attachment.String()).To(Equal(`container "c1" (network "podman/front", interface "eth0")`))
		g.Expect(fmt.Sprint(req.Interface.Addresses, req.Interface.Routes)).To(Equal("[fd00:89::2/64 10.89.0.2/24] [10.7.0.0/16]"))
		g.Expect(fmt.Sprintf("%s %s", req.Container.Request.SNATTo, req.Container.Request.Interface)).To(Equal("[192.0.2.11] wg0"))
		g.Expect([]string{req.Container.Given.Network, req.Container.Given.Name, req.Container.Args["K8S_POD_NAME"]}).To(Equal([]string{"front", "web", "web"}))
	}
}

func TestOnlyBridgesWithAWayOutAreJoined(t *testing.T) {
	const subnets = `"subnets": [{"subnet": "10.89.0.0/24"}]`
	for _, info := range []string{`"driver": "macvlan", ` + subnets, `"driver": "bridge", "internal": true, ` + subnets, `"driver": "bridge"`} {
		g := NewWithT(t)
		c, err := parseInput(inputOf(`{"side": {"interface_name": "eth1"}, "front": {`+frontPlace+`}}`, frontInfo+`, "side": {`+info+`}`), "")
		g.Expect(c.attachments, err).To(ConsistOf(HaveField("Network", "front")))
		g.Expect(c.ignored).NotTo(HaveOccurred())

		c, err = parseInput(inputOf(`{"side": {`+frontPlace+`}}`, `"side": {`+info+`}`), "")
		g.Expect(c.attachments, err).To(BeEmpty())
		g.Expect(c.ignored).To(MatchError(ContainSubstring(`the request of "web" has no effect on the network "side"`)))
	}
}

func TestUnknownInputIsNotGuessedAt(t *testing.T) {
	for _, stdin := range [][]byte{
		nil, []byte("null"), []byte("[]"), []byte(`{"container_id": "c1", "nets": {}}`),
		inputOf(`"front"`, frontInfo),
		inputOf(`{"back": {`+frontPlace+`}}`, frontInfo),
		inputOf(`{"front": {"interface_name": "eth0", "ips": ["10.89.0.2"]}}`, frontInfo),
		inputOf(`{"front": {"interface_name": "eth0", "static_ips": ["10.89.0.2/24"]}}`, frontInfo),
		inputOf(`{"front": {"interface_name": "eth0", "static_ips": ["10.90.0.2"]}}`, frontInfo),
	} {
		c, err := parseInput(stdin, "")
		NewWithT(t).Expect(err).To(HaveOccurred(), string(stdin))
		NewWithT(t).Expect(c.attachments).To(BeEmpty())
	}
}

func TestWhichCommandsAreOurs(t *testing.T) {
	for line, want := range map[string]string{
		"--config /run/n --rootless=false --aardvark-binary=/a setup /run/netns/x": "setup",
		"--rootless=false --plugin-directory /p teardown /run/netns/x":             "teardown",
		"--config /run/n --rootless=true --aardvark-binary=/a setup /run/netns/x":  "",
		"--rootless=false update setup --network-dns-servers 192.0.2.1":            "",
		"--rootless=false update teardown --network-dns-servers=192.0.2.1":         "",
		"--version":          "",
		"firewall-reload":    "",
		"setup /run/netns/x": "unknown",
		"--rootless=false setup --fast /run/netns/x": "unknown",
	} {
		c, err := parseCommand(strings.Fields(line))
		if err != nil {
			c.verb = "unknown"
		}
		NewWithT(t).Expect(c.verb).To(Equal(want), line)
	}
}

func FuzzInput(f *testing.F) {
	f.Add(inputOf(`{"front": {`+frontPlace+`}}`, frontInfo))
	f.Add(inputOf(`[{"name": "front", `+frontPlace+`}, {"name": "side"}]`, frontInfo+`, "side": {"driver": "ipvlan"}`))
	f.Fuzz(func(t *testing.T, stdin []byte) {
		c, err := parseInput(stdin, "")
		if err != nil && len(c.attachments) > 0 {
			t.Fatalf("attachments beside the error %v", err)
		}
		for _, a := range c.attachments {
			req, _ := a.Request() // a refusal is a right answer too
			if a.Network == "" || req.ContainerID == "" || req.IfName == "" || len(req.Interface.Addresses) == 0 {
				t.Fatalf("incomplete: %+v", a)
			}
			for _, own := range req.Interface.Addresses {
				if !own.IsValid() || own.Addr().Is4In6() {
					t.Fatalf("the address %s", own)
				}
			}
		}
	})
}
