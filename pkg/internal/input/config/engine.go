package config

import (
	"errors"
	"maps"
	"slices"
	"strings"
)

const (
	// A runtime's call loses its type on the way to an Entry, so no conflist can pass for this one.
	engineEntry = `{"type":"engine","masquerade":"auto"}`
	labelPrefix = "ip-masq."
)

// EngineEntry stands in for a conflist entry on podman 5's and Docker's networks. It leaves
// to the engine what the policy does not name, whether or not the engine masquerades that.
func EngineEntry() []byte { return []byte(engineEntry) }

// RequestOfLabels reads the ip-masq.* keys of a container and of its network. Their
// ranges are joined, and the container's source, gateway or interface replaces the network's.
func RequestOfLabels(own, network map[string]string) (Request, error) {
	r, err := readLabels(own)
	if err != nil {
		return Request{}, err
	}
	wide, err := readLabels(network)
	if err != nil {
		return Request{}, err
	}
	r.Keep, r.Masquerade = join(wide.Keep, r.Keep), join(wide.Masquerade, r.Masquerade)
	if r.Gateway == "" && r.SNATTo == nil && r.Interface == "" {
		r.Gateway = wide.Gateway
	}
	if r.Gateway == "" && r.SNATTo == nil {
		r.SNATTo = wide.SNATTo
	}
	if r.Gateway == "" && r.Interface == "" {
		r.Interface = wide.Interface
	}
	if err := checkDisjoint(r.lists()); err != nil {
		return Request{}, err
	}
	return r, nil
}

func readLabels(labels map[string]string) (Request, error) {
	var r Request
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if !hasPrefixFold(key, labelPrefix) {
			continue
		}
		// podman ends an option at a comma, so spaces separate too.
		list := strings.Join(strings.Fields(labels[key]), ",")
		if err := r.take(labelKeys, key, list); err != nil {
			return Request{}, err
		}
	}
	return r, nil
}

// IsRefusedRequest reports whether err is about what a container asked for, and not about the policy or the node.
func IsRefusedRequest(err error) bool {
	fault, is := errors.AsType[*Error](err)
	return is && fault.File == RequestOrigin
}
