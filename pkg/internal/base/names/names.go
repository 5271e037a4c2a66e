// Package names turns an attachment's names into text that is safe in a
// chain name, a comment and a path.
package names

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net/url"
	"strings"
)

// Attachment is one interface of one container on one network.
type Attachment struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
}

// Key stands for an attachment in the kernel and on disk: a hash of its
// network, then a hash of all three names. The recipe is a stored format.
type Key string

const (
	networkHashLen = 6
	// KeyLen fills the 28 characters of an iptables chain name.
	KeyLen = 20
)

// Key returns a's key.
func (a Attachment) Key() Key {
	all := a.Network + "\x00" + a.ContainerID + "\x00" + a.IfName
	return Key(NetworkHash(a.Network) + Hash([]byte(all), KeyLen-networkHashLen))
}

// In reports whether the key belongs to the network.
func (k Key) In(network string) bool { return strings.HasPrefix(string(k), NetworkHash(network)) }

// ParseKey accepts only what Key can return.
func ParseKey(s string) (Key, bool) {
	return Key(s), len(s) == KeyLen && strings.Trim(s, "abcdefghijklmnopqrstuvwxyz234567") == ""
}

// NetworkHash starts the name of every kernel object of a network.
func NetworkHash(network string) string { return Hash([]byte(network), networkHashLen) }

// Hash returns a digest of n lower-case letters and digits.
func Hash(data []byte, n int) string {
	sum := sha256.Sum256(data)
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:n])
}

// Label returns the names for a comment, cut to limit bytes. They are
// percent-encoded, because iptables and nft each unquote in their own way.
func (a Attachment) Label(limit int) string {
	label := fmt.Sprintf("%s net=%s if=%s", url.QueryEscape(a.ContainerID), url.QueryEscape(a.Network), url.QueryEscape(a.IfName))
	return label[:min(len(label), limit)]
}

// ParseLabel returns the names in a label, or the zero Attachment unless they
// hash to key. So a label that was cut short never names the wrong container.
func ParseLabel(label string, key Key) Attachment {
	id, rest, _ := strings.Cut(label, " net=")
	network, ifName, _ := strings.Cut(rest, " if=")
	unescape := func(s string) string {
		plain, _ := url.QueryUnescape(s)
		return plain
	}
	a := Attachment{Network: unescape(network), ContainerID: unescape(id), IfName: unescape(ifName)}
	if a.Key() != key {
		return Attachment{}
	}
	return a
}

func (a Attachment) String() string {
	return fmt.Sprintf("container %q (network %q, interface %q)", a.ContainerID, a.Network, a.IfName)
}

const longIDDigits = 64

func isLongID(id string) bool {
	return len(id) == longIDDigits && strings.Trim(id, "0123456789abcdef") == ""
}

// ShortID cuts a 64-digit ID to what crictl shows, and nerdctl's to what that shows.
func ShortID(id string) string {
	const crictl, nerdctl = 13, 12
	if isLongID(id) {
		return id[:crictl]
	}
	if _, digits, ok := SplitNerdctlID(id); ok {
		return digits[:nerdctl]
	}
	return id
}

// SplitNerdctlID takes apart what nerdctl sends as an ID: the containerd
// namespace, a hyphen, and the 64 digits that its user knows.
func SplitNerdctlID(id string) (namespace, digits string, ok bool) {
	hyphen := strings.LastIndexByte(id, '-')
	if hyphen < 1 || !isLongID(id[hyphen+1:]) {
		return "", "", false
	}
	return id[:hyphen], id[hyphen+1:], true
}

// ChainPrefix starts the name of each attachment's own iptables chain.
const ChainPrefix = "CNI-IPM-"

// Chain returns the attachment's own iptables chain.
func (k Key) Chain() string { return ChainPrefix + string(k) }
