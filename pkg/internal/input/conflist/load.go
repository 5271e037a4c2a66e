package conflist

import (
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/config/document"
	"ip-masq/pkg/policy"
)

// Loaded is a network with the settings of our entry and of the policy files that it names.
type Loaded struct {
	// Network is empty for a file that holds our entry alone.
	Network
	Settings *config.Settings
	Warnings []config.Warning

	main Plugin
}

// Ineffective warns of what can decide no connection on this network.
func (l *Loaded) Ineffective() []config.Warning {
	if reason := l.main.NoEffect(); reason != "" {
		return []config.Warning{{Origin: l.main.Origin(), Message: reason}}
	}
	// Other plugins give a container a single address, and of several subnets it is in only one.
	var own []netip.Prefix
	for _, subnet := range l.Subnets {
		isRival := func(other netip.Prefix) bool { return other != subnet && other.Addr().Is4() == subnet.Addr().Is4() }
		if slices.Contains([]string{"bridge", "ptp"}, l.main.LinkType()) && !slices.ContainsFunc(l.Subnets, isRival) {
			own = append(own, subnet)
		}
	}
	return l.Settings.Ineffective(own)
}

// IsConflist tells a runtime's file from a policy file.
func IsConflist(file config.File) bool {
	text, _ := document.Decode(file.Data) // the reader of either kind reports what is not text
	root := gjson.ParseBytes(text)
	return filepath.Ext(file.Name) == Extension || setting(root, "type").Str == EntryType ||
		setting(root, "cniVersion").Exists() || setting(root, "cniVersions").Exists() || setting(root, "plugins").Exists()
}

// Load checks a conflist as a runtime and an ADD would. A file that holds our
// entry alone, as a drop-in does, is taken too.
func Load(file config.File) (*Loaded, error) {
	text := string(file.Data)
	if err := checkSyntax(file.Name, text); err != nil {
		return nil, err
	}
	if alone := (Plugin{file.Name, text, gjson.Parse(text)}); alone.isOurs() {
		return loadEntry(alone, List{})
	}
	list, err := parseAt(file.Name, text, gjson.Parse(text))
	if err != nil {
		return nil, err
	}
	if isFile(file.Name) { // a stream has no folder
		list.dropIns, err = list.readDropIns()
		if err != nil {
			return nil, err
		}
	}
	if inUse, ok := CopyOf(file.Name); ok && !list.Entry().Exists() {
		return inUse.Load()
	}
	// A meta-plugin's containers get the policy from its default network.
	if behind := (File{List: list}).DefaultNetwork(); len(behind) > 0 && !list.Entry().Exists() {
		return behind[0].Load()
	}
	return list.Load()
}

// Load is the package's Load for a list that has been read.
func (l List) Load() (*Loaded, error) {
	if err := l.Check(); err != nil {
		return nil, err
	}
	if !l.Entry().Exists() {
		at := policy.Origin{File: l.Path}
		return nil, invalid(at, `no plugin has "type": "ip-masq"`, "add one with: ip-masq install --conflist "+config.Place(at))
	}
	return loadEntry(l.Entry(), l)
}

func loadEntry(entry Plugin, list List) (*Loaded, error) {
	settings, warnings, err := config.LoadEntry(entry.Origin(), []byte(entry.value.Raw))
	if err != nil {
		return nil, err
	}
	return &Loaded{list.Network(), settings, warnings, list.Main()}, nil
}
