package conflist

import (
	"cmp"
	"slices"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/policy"
)

// Plugin is one link of a network's chain. The zero value is one that does not exist.
type Plugin struct {
	// Path is the list's file, or a drop-in's own.
	Path  string
	text  string
	value gjson.Result
}

// Exists is false for the plugin that a list lacks.
func (p Plugin) Exists() bool { return p.value.Exists() }

// Type is the name of the plugin's program.
func (p Plugin) Type() string { return p.setting("type").Str }

// Origin is where the plugin's configuration starts.
func (p Plugin) Origin() policy.Origin {
	return policy.Origin{File: p.Path, Line: lineAt(p.text, p.value.Index)}
}

func (p Plugin) setting(path ...string) gjson.Result { return setting(p.value, path...) }

func (p Plugin) isOurs() bool { return p.Type() == EntryType }

func (p Plugin) mayGiveAddress() bool { return !p.isOurs() && p.Type() != "loopback" }

// LinkType names the plugin that makes the container's link: flannel leaves that to another.
func (p Plugin) LinkType() string {
	if p.Type() == flannelType {
		return cmp.Or(p.setting("delegate", "type").Str, "bridge")
	}
	return p.Type()
}

func (p Plugin) usesVeths() bool {
	return slices.Contains([]string{"bridge", "ptp", "calico", "cilium-cni", "cni-kindnet", "weave-net", "antrea", "aws-cni"}, p.LinkType())
}

// NoEffect says why the node's NAT never sees the packets of the plugin's containers, or is "".
func (p Plugin) NoEffect() string {
	link, settings := p.LinkType(), p.value
	if p.Type() == flannelType {
		settings = p.setting("delegate")
	}
	bypasses := slices.Contains([]string{"macvlan", "macvtap", "ipvlan", "vlan", "host-device", "sriov", "ib-sriov"}, link)
	if !bypasses || link == "ipvlan" && setting(settings, "mode").Str == "l3s" {
		return ""
	}
	return "packets leave a " + link + " link without passing the node's NAT, so ip-masq has no effect on them"
}

func (p Plugin) bridge() string {
	const defaultBridge = "cni0"
	switch {
	case p.LinkType() != "bridge":
		return ""
	case p.Type() == flannelType:
		return cmp.Or(p.setting("delegate", "bridge").Str, defaultBridge)
	}
	return cmp.Or(p.setting("bridge").Str, defaultBridge)
}

// HasIPMasq reports whether the plugin masquerades each container by its address, as bridge's ipMasq does.
func (p Plugin) HasIPMasq() bool {
	if p.Type() != flannelType {
		return p.setting("ipMasq").Bool()
	}
	if chosen := p.setting("delegate", "ipMasq"); chosen.Exists() {
		return chosen.Bool()
	}
	// flannel has bridge masquerade whenever flanneld does not.
	return !readFlannelEnv(p).masquerades
}

// Masquerades reports whether the plugin, or its daemon, gives containers a way out by itself.
func (p Plugin) Masquerades() bool { return p.HasIPMasq() || readFlannelEnv(p).masquerades }
