package docker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/input/cniresult"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/tools/engines"
)

const (
	requestPrefix, composePrefix   = "ip-masq.", "com.docker.compose."
	composeProject, composeService = composePrefix + "project", composePrefix + "service"
	// Compose sets this on each container, and on no image.
	composeHash = composePrefix + "config-hash"
)

// sender is a veth on one of Docker's bridges, and what Docker says of it.
type sender struct {
	engines.Attachment
	// ignored lists the requests that the container has from its image.
	ignored []string
	// fault says why it cannot be described.
	fault error
}

// title names it in a message.
func (s sender) title() string {
	if s.Name == "" {
		return fmt.Sprintf("the endpoint %s on Docker's network %q", names.ShortID(s.ContainerID), s.Network)
	}
	return fmt.Sprintf("the container %q on Docker's network %q", s.Name, s.Network)
}

// describe finds out who is behind some of the census's veths. The census must be older than
// this call: whoever held an address then has joined its network, and so is listed by its ID.
func describe(ctx context.Context, a *api, networks []network, census links.Census, veths []links.Veth) ([]sender, error) {
	var senders []sender
	var ids []string
	for _, n := range networks {
		bridge := census.Bridges[n.bridge()]
		ports := slices.DeleteFunc(slices.Clone(veths), func(v links.Veth) bool { return !v.On(bridge) })
		if n.Internal || len(ports) == 0 {
			continue
		}
		whole, err := get[network](ctx, a, "/networks/"+url.PathEscape(n.ID))
		if err != nil && !errors.Is(err, errNotFound) {
			return nil, err
		}
		for _, id := range slices.Sorted(maps.Keys(whole.Containers)) {
			if s, found := senderOf(n, id, whole.Containers[id], census, ports); found {
				senders, ids = append(senders, s), append(ids, id)
			}
		}
	}
	if len(senders) == 0 {
		return nil, nil
	}
	containers, err := a.containers(ctx, ids)
	if err != nil {
		return nil, err
	}
	for i := range senders {
		// What is not listed is no container, such as a step of a build.
		if c, listed := containers[senders[i].ContainerID]; listed {
			senders[i].name(ctx, a, c)
		}
	}
	return senders, nil
}

func senderOf(n network, id string, e endpoint, census links.Census, ports []links.Veth) (s sender, found bool) {
	var addresses []netip.Prefix
	for _, text := range []string{e.IPv4Address, e.IPv6Address} {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			addresses = append(addresses, prefix)
		}
	}
	// Docker lists an endpoint under this prefix until somebody has joined it.
	if len(addresses) == 0 || strings.HasPrefix(id, "ep-") {
		return s, false
	}
	for _, veth := range ports {
		if !slices.Contains(census.Holders[addresses[0].Addr()], veth.Far) {
			continue
		}
		ifName, err := veth.FarName() // it fails once the veth is gone
		return sender{Attachment: engines.Attachment{
			Engine: names.Docker, Network: n.Name, NetworkLabels: n.Labels, ContainerID: id, IfName: ifName,
			Interface: cniresult.Interface{Addresses: addresses, HostLink: links.Link{Name: veth.Name, Index: uint32(veth.Index)}},
		}}, err == nil
	}
	return s, false
}

// name takes a container's name and its own labels. Whoever built its image must not choose its source.
func (s *sender) name(ctx context.Context, a *api, c container) {
	s.Name = c.name()
	keys := slices.Sorted(maps.Keys(c.Labels))
	if !slices.ContainsFunc(keys, func(key string) bool { return isRequest(key) || strings.HasPrefix(key, composePrefix) }) {
		return
	}
	ofImage, err := a.imageLabels(ctx, c.ImageID)
	if err != nil && (!errors.Is(err, errNotFound) || slices.ContainsFunc(keys, isRequest)) {
		s.fault = fmt.Errorf("its own labels cannot be told from its image's: %w; create the container again", err)
		return
	}
	s.Labels = map[string]string{}
	for _, key := range keys {
		if value, inImage := ofImage[key]; !inImage || value != c.Labels[key] {
			s.Labels[key] = c.Labels[key]
		} else if isRequest(key) {
			s.ignored = append(s.ignored, key)
		}
	}
	// An image that compose has built has the same project and service as its containers.
	byCompose := s.Labels
	if s.Labels[composeHash] != "" {
		byCompose = c.Labels
	}
	s.ComposeProject, s.ComposeService = byCompose[composeProject], byCompose[composeService]
}

func isRequest(key string) bool { return strings.HasPrefix(strings.ToLower(key), requestPrefix) }
