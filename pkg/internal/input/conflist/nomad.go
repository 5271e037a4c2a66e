package conflist

import (
	"net/netip"

	"ip-masq/pkg/internal/input/config"
)

// LoadNomadBridge is Load for the network that Nomad builds in code, with its
// default subnet, as the wrapper serves it.
func LoadNomadBridge() (*Loaded, error) {
	files, err := config.ReadFiles([]string{config.DefaultConfigPath})
	if err != nil {
		return nil, err
	}
	source, err := config.ParseFiles(files)
	if err != nil {
		return nil, err
	}
	loaded := &Loaded{Network: Network{Name: "nomad", Subnets: []netip.Prefix{netip.MustParsePrefix("172.26.64.0/20")}}}
	loaded.Settings, loaded.Warnings = config.Merge(&config.Source{}, source, true)
	return loaded, nil
}
