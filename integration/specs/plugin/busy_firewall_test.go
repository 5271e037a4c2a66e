package plugin_test

import (
	"fmt"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

var _ = OnBackends([]lab.Backend{lab.Nftables, lab.NFT}, "while another table is reloaded again and again", func(backend lab.Backend) {
	It("CHECK passes, and ADD finds nothing to repair", Slow, func() {
		node, network := NewNode(backend), Pods(backend, Exempting)
		// The kernel lists chains in pages, by position. These come before ours, and
		// their number changes with each reload.
		for file, chains := range map[string]int{"/run/few": 1, "/run/many": 600} {
			var table strings.Builder
			table.WriteString("add table inet other\nflush table inet other\n")
			for i := range 600 {
				fmt.Fprintf(&table, "add chain inet other c%d\n", i)
				if i >= chains {
					fmt.Fprintf(&table, "delete chain inet other c%d\n", i)
				}
			}
			Expect(node.WriteFile(file, table.String())).To(Succeed())
		}
		Expect(node.Sh("nft -f /run/many")).To(Succeed())
		web := Must(node.RunContainer("web", network))
		reloads := Must(node.Start(lab.Command{Args: []string{"sh", "-ec", "while :; do nft -f /run/few; nft -f /run/many; echo again; done"}}))
		Eventually(reloads.Output).Should(ContainSubstring("again"))

		for range 200 {
			Expect(node.Plugin(web.Call("CHECK", network)).Err()).To(Succeed())
		}
		for range 10 {
			Expect(node.Plugin(web.Call("ADD", network)).Err()).To(Succeed())
		}
		Expect(reloads.Exited()).To(BeFalse(), reloads.Output())
		Expect(node.Tool("metrics").Stdout).To(ContainSubstring("ip_masq_drift_repairs_total 0\n"))
		ExpectExempting(web)
	})
})
