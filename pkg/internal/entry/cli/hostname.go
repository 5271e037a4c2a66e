package cli

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/tools/explain"
	"ip-masq/pkg/policy"
)

// parseDestination reads ADDR or NAME, each with or without :PORT. A name leaves the flow without a Destination.
func parseDestination(text string) (policy.Flow, error) {
	to, err := parseEndpoint(text)
	if err == nil {
		return policy.Flow{Destination: to.Addr(), Port: to.Port()}, nil
	}
	host, portText, hasPort := strings.Cut(text, ":")
	name, nameErr := config.ParseName(host)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if nameErr != nil || hasPort && portErr != nil {
		return policy.Flow{}, usageErrorf("invalid address %q; use 192.0.2.7, 192.0.2.7:443, [2001:db8::7]:443 or a name in hosts: other names are not looked up", text)
	}
	return policy.Flow{Host: name, Port: uint16(port)}, nil
}

// addressHost gives a flow that has a name its Destination, and reports whether that only stands in for one.
func addressHost(node *inventory.Snapshot, container string, flow *policy.Flow) (standsIn bool, err error) {
	if flow.Host == "" {
		return false, nil
	}
	var isLearnt bool
	flow.Destination, isLearnt, err = explain.AddressOf(node, container, flow.Host)
	if errors.As(err, new(explain.Unlisted)) {
		err = usageError{err}
	}
	return !isLearnt, err
}

func standInNote(host string, standIn netip.Addr) string {
	return "the container has not looked " + host + " up, so " + standIn.String() + " stands for its address"
}
