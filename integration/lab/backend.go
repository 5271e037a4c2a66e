package lab

import (
	"errors"
	"os"
	"path/filepath"
)

// Variant is one of the two builds of iptables.
type Variant string

// The variants, as they appear in the names of the commands.
const (
	IptablesNFT    Variant = "nft"
	IptablesLegacy Variant = "legacy"
)

// Backend is one way to run the product.
type Backend struct {
	Name string
	// Iptables is the variant for NewNode.
	Iptables Variant
	// Setting is the value of the backend key.
	Setting string
	// NoComments sets "comments": "off".
	NoComments bool
}

// The iptables back ends use the `iptables` on the node's PATH, so that a shim
// can stand in for it.
var (
	Nftables = Backend{Name: "nftables", Iptables: IptablesNFT, Setting: "nftables"}
	NFT      = Backend{Name: "iptables-nft", Iptables: IptablesNFT, Setting: "iptables"}
	Legacy   = Backend{Name: "iptables-legacy", Iptables: IptablesLegacy, Setting: "iptables"}

	// Backends holds all three.
	Backends = []Backend{Nftables, NFT, Legacy}
)

// WithoutComments returns the back end in its comment-free mode.
func (b Backend) WithoutComments() Backend {
	b.NoComments = true
	return b
}

// Plugin returns ip-masq's entry in a conflist. settings is a JSON object.
func (b Backend) Plugin(settings string) Config {
	entry := Config{"type": "ip-masq", "backend": b.Setting}
	if b.NoComments {
		entry["comments"] = "off"
	}
	return entry.With(settings)
}

// UseIptables chooses what `iptables` and its siblings are on the node's PATH,
// as update-alternatives does.
func (n *Node) UseIptables(variant Variant) error {
	dir := filepath.Join(n.Dir, "alternatives")
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	for _, command := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			target, err := lookPath(command+"-"+string(variant)+suffix, systemPath)
			if err != nil {
				continue // a node may lack iptables; whatever needs it says so
			}
			if err := os.Symlink(target, filepath.Join(dir, command+suffix)); err != nil {
				return err
			}
		}
	}
	return nil
}
