package diagnosis_test

import (
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

const (
	clinicConflist = ConfDir + "10 pods.conflist"
	clinicPort     = 443
)

// clinic is a working node that no remedy may harm: web is behind a Service
// and a host port, and db is its neighbour.
type clinic struct {
	*lab.Node
	network lab.Network
	web, db *lab.Container
}

func clinicNetwork(backend lab.Backend, settings string) lab.Network {
	return lab.NewNetwork("pods", lab.Bridge("cni0", SubnetV4, SubnetV6), lab.Portmap(), backend.Plugin(settings))
}

// newClinic runs the scripts before it starts its containers.
func newClinic(backend lab.Backend, network lab.Network, scripts ...string) *clinic {
	GinkgoHelper()
	c := newEmptyClinic(backend, network)
	for _, script := range scripts {
		Expect(c.Sh(script)).To(Succeed())
	}
	c.admit()
	return c
}

func newEmptyClinic(backend lab.Backend, network lab.Network) *clinic {
	GinkgoHelper()
	c := &clinic{Node: NewNode(backend), network: network}
	c.furnish()
	return c
}

func (c *clinic) furnish() {
	GinkgoHelper()
	Expect(c.HideInstallations()).To(Succeed())
	Expect(c.Sh("mkdir /opt/cni/bin; ln -s " + c.CNIPath[1] + "/* /opt/cni/bin")).To(Succeed())
	Expect(c.WriteFile(clinicConflist, c.network.JSON())).To(Succeed())
	addHairpinService(c.Node)
}

func (c *clinic) admit() {
	GinkgoHelper()
	c.web, c.db = Serve(c.Node, "web", clinicPort, c.network), Must(c.RunContainer("db", c.network))
	Expect(c.db.Listen(lab.Port)).To(Succeed())
}

func (c *clinic) expectUnharmed() {
	GinkgoHelper()
	ExpectSources(c.web, map[string]string{serviceV4: GatewayV4, serviceV6: GatewayV6, c.db.V4(): c.web.V4(), c.db.V6(): c.web.V6()})
	ExpectServes(c.Node, "web", clinicPort)
	Expect(c.SeenBy(ElsewhereV4)).To(Equal(lab.NodeV4), "the node's own way out")
	Expect(c.SeenBy(ElsewhereV6)).To(Equal(lab.NodeV6), "the node's own way out")
}

// try runs a remedy in a shell, as an operator would, and proves that it did no
// harm. The editor there replaces the content of its file with edited.
func (c *clinic) try(d Diagnosis, edited string) lab.Result {
	GinkgoHelper()
	Expect(d.Remedy).NotTo(BeEmpty())
	Expect(c.WriteFile("/run/editor", "#!/bin/sh\nfor file; do :; done\nprintf %s \"$EDITED\" >\"$file\"\n")).To(Succeed())
	path := strings.Join(append([]string{filepath.Dir(c.Binary)}, c.Path...), ":")
	result := c.Exec(lab.Command{Args: []string{"sh", "-ec", d.Remedy}, Env: []string{"PATH=" + path, "EDITOR=/run/editor", "EDITED=" + edited}})
	c.expectUnharmed()
	return result
}

// paste is try for a remedy that must succeed.
func (c *clinic) paste(d Diagnosis, edited string) {
	GinkgoHelper()
	Expect(c.try(d, edited).Err()).To(Succeed())
}

func (c *clinic) find(level, check, words string) Diagnosis {
	GinkgoHelper()
	return ExpectComplaint(c.Node, level, check, words)
}

func (c *clinic) expectContent() {
	GinkgoHelper()
	Expect(Complaints(c.Node)).To(BeEmpty())
}

// cure proves that doctor has a finding, and none once its remedy has run.
func (c *clinic) cure(level, check, words string) {
	GinkgoHelper()
	c.paste(c.find(level, check, words), "")
	c.expectContent()
}

func (c *clinic) sh(script string) {
	GinkgoHelper()
	Expect(c.Sh(script)).To(Succeed())
}

func (c *clinic) write(path, content string) {
	GinkgoHelper()
	Expect(c.WriteFile(path, content)).To(Succeed())
}

// diagnoseWithoutTrace runs doctor without the right to enter a namespace, as in the DaemonSet.
func (c *clinic) diagnoseWithoutTrace() []Diagnosis {
	GinkgoHelper()
	return FindingsOf(c.Exec(lab.Command{Args: []string{"setpriv", "--bounding-set=-sys_admin", c.Binary, "doctor", "--json"}}))
}
