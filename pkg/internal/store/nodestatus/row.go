package nodestatus

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Row is the status of the node's IPMasqNode. Lists are text, as kubectl's columns need.
type Row struct {
	Policy   PolicyState `json:"policy"`
	Revision string      `json:"revision,omitempty"`
	Pods     int         `json:"pods"`
	// Gateways names those of which the node is a part, and Holds its floating addresses.
	Gateways string `json:"gateways,omitempty"`
	Holds    string `json:"holds,omitempty"`
	// Faults names doctor's checks that have one, and Messages says what they are.
	Faults   string   `json:"faults,omitempty"`
	Messages []string `json:"messages,omitempty"`
}

// PolicyState says what has become of the ConfigMaps on a node.
type PolicyState string

// The states.
const (
	InForce      PolicyState = "InForce"
	Pending      PolicyState = "Pending"
	Rejected     PolicyState = "Rejected"
	NotInstalled PolicyState = "NotInstalled"
)

// Digest is the same for a ConfigMap in the API server and for the files that a pod sees of it.
// It is "" for one that is missing or empty.
func Digest(files map[string][]byte) string {
	keys := slices.DeleteFunc(slices.Sorted(maps.Keys(files)), func(key string) bool { return strings.HasPrefix(key, ".") })
	if len(keys) == 0 {
		return ""
	}
	digest := sha256.New()
	for _, key := range keys {
		fmt.Fprintf(digest, "%q %d %s", key, len(files[key]), files[key])
	}
	return hex.EncodeToString(digest.Sum(nil))
}
