// Package lab makes throwaway container hosts out of namespaces, for the
// tests, the demo, the soak and the benchmark. It needs root, or root in a
// user namespace, and changes nothing on the machine but a temporary folder.
//
//	container ── bridge or ptp ── node ── eth0 ──┬── outside
//	                                   └─ ens1 ──┘
//
// The outside is one more namespace. It answers for every address with the
// source that it saw, so no packet leaves the machine.
//
//	node, err := lab.NewNode(lab.IptablesNFT)
//	defer node.Close()
//	pods := lab.NewNetwork("pods",
//		lab.Bridge("cni0", "10.244.1.0/24"),
//		lab.Nftables.Plugin(`{"nonMasqueradeCIDRs": ["10.240.0.0/16"]}`))
//	web, err := node.RunContainer("web", pods)
//	source, err := web.SeenBy("10.240.0.9") // "10.244.1.2"
//
// The programs come from bin/ in the checkout: run `make build plugins` first.
package lab
