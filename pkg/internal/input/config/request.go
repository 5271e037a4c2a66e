package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"go4.org/netipx"

	"ip-masq/pkg/policy"
)

const (
	annotationsCapability = "io.kubernetes.cri.pod-annotations"
	annotationPrefix      = "ip-masq/"
	argPrefix             = "IP_MASQ_"

	// RequestOrigin is the file name of what a container asked for itself.
	RequestOrigin = "request"
)

// Container is what the runtime said about one container. Records store it.
type Container struct {
	// Args holds CNI_ARGS, less the requests.
	Args    map[string]string `json:"args,omitempty"`
	Given   Given             `json:"given,omitzero"`
	Request Request           `json:"request,omitzero"`
	// Static is set if an annotation says that the pod is a static one.
	Static bool `json:"static,omitempty"`

	// Served is set if, under masquerade: auto, another program masquerades the container's network.
	Served bool `json:"served,omitempty"`

	// RepliesDropped is set if the node drops replies to the container's own address, as Docker 28's rules do.
	// It then has no exemptions, which would make their ranges unreachable.
	RepliesDropped bool `json:"repliesDropped,omitempty"`

	// The rest is what the cluster said, as far as the policy needs it.
	Labels   Labels `json:"labels,omitempty"`
	RangesID string `json:"ranges,omitempty"`
	// ByName is set for a pod whose runtime sends no UID, and which is found by its name.
	ByName bool `json:"byName,omitempty"`
	// Ranges are those of RangesID. They are stored apart, as containers share them.
	Ranges *ClusterRanges `json:"-"`
}

// Identity is a container as people know it: its pod, its job, or its name in an engine.
type Identity struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
}

// Identity prefers Nomad's names, since a job may set Kubernetes' keys itself.
func (c Container) Identity() Identity {
	if c.Given.Name != "" {
		return Identity{Name: c.Given.Name}
	}
	if namespace, nomad := c.Args[argNomadNamespace]; nomad {
		return Identity{Namespace: namespace, Name: c.Args["NOMAD_JOB_ID"]}
	}
	return Identity{Namespace: c.Args[argPodNamespace], Name: c.Args[argPodName]}
}

// Qualified returns namespace/name, or as much of it as is known.
func (i Identity) Qualified() string {
	if i.Namespace == "" {
		return i.Name
	}
	return i.Namespace + "/" + i.Name
}

// Request is what a container's owner, who may be untrusted, asks for.
type Request struct {
	Keep       RangeList `json:"nonMasqueradeCIDRs,omitempty"`
	Masquerade RangeList `json:"masqueradeCIDRs,omitempty"`
	// SNATTo holds at most one address of each family.
	SNATTo  []netip.Addr `json:"snatTo,omitempty"`
	Gateway string       `json:"gateway,omitempty"`
	// Interface names the link by which the container leaves, or not at all.
	Interface string `json:"interface,omitempty"`
}

// requestKeys names one channel's keys for Keep, Masquerade, SNATTo, Gateway and Interface.
type requestKeys [5]string

var (
	annotationKeys = requestKeys{"ip-masq/non-masquerade-cidrs", "ip-masq/masquerade-cidrs", "ip-masq/snat-to", "ip-masq/gateway", "ip-masq/interface"}
	labelKeys      = requestKeys{"ip-masq.non-masquerade-cidrs", "ip-masq.masquerade-cidrs", "ip-masq.snat-to", "ip-masq.gateway", "ip-masq.interface"}
	argKeys        = requestKeys{"IP_MASQ_NON_MASQUERADE_CIDRS", "IP_MASQ_MASQUERADE_CIDRS", "IP_MASQ_SNAT_TO", "IP_MASQ_GATEWAY", "IP_MASQ_INTERFACE"}
	settingKeys    = requestKeys{keyKeep, keyMasquerade, keySNATTo, keyGateway, keyInterface}
)

// Container joins the requests in CNI_ARGS, pod annotations and args.cni.
// Whether they are allowed is for Settings.Policy to say.
func (c Call) Container(cniArgs string) (Container, error) {
	container := Container{Given: Given{Network: c.Name}}
	if err := container.takeArgs(cniArgs); err != nil {
		return Container{}, err
	}
	for key, value := range c.annotations.ForEach {
		if key.Str == sourceAnnotation {
			container.Static = value.Str == "file" || value.Str == "http"
		} else if hasPrefixFold(key.Str, annotationPrefix) {
			if err := container.Request.takeJSON(annotationKeys, key.Str, value); err != nil {
				return Container{}, err
			}
		}
	}
	for key, value := range c.args.ForEach {
		// Other plugins' arguments stand here too, with no prefix to tell them by.
		// A key as common as "interface" may well be one of theirs.
		if meant, ours := nearMiss(key.Str, settingKeys[:]); ours && meant != keyInterface {
			if err := container.Request.takeJSON(settingKeys, key.Str, value); err != nil {
				return Container{}, err
			}
		}
	}
	if err := checkDisjoint(container.Request.lists()); err != nil {
		return Container{}, err
	}
	return container, nil
}

// takeArgs lets the last of a repeated name win, as libcni does.
func (c *Container) takeArgs(cniArgs string) error {
	for pair := range strings.SplitSeq(strings.ToValidUTF8(cniArgs, "\uFFFD"), ";") {
		key, value, paired := strings.Cut(pair, "=")
		switch trimmed := strings.TrimSpace(key); {
		case hasPrefixFold(trimmed, argPrefix):
			if err := c.Request.take(argKeys, trimmed, value); err != nil {
				return err
			}
		case paired && key != "IgnoreUnknown":
			if c.Args == nil {
				c.Args = map[string]string{}
			}
			c.Args[key] = value
		}
	}
	return nil
}

func (r *Request) takeJSON(keys requestKeys, key string, value gjson.Result) error {
	if value.IsObject() {
		return badValue(requestOrigin(), quote(key), value.Raw, "use a list, or items with commas between them")
	}
	for _, item := range value.ForEach { // a lone value counts as a list of one
		if err := r.take(keys, key, item.String()); err != nil {
			return err
		}
	}
	return nil
}

func (r *Request) take(keys requestKeys, key, list string) error {
	which := slices.IndexFunc(keys[:], func(known string) bool { return strings.EqualFold(known, key) })
	if which < 0 {
		return invalid(requestOrigin(), "unknown key "+quote(key), "use one of "+strings.Join(keys[:], ", "))
	}
	if len(list) > MaxBytes {
		return tooLarge(requestOrigin())
	}
	for item := range commaSeparated(list) {
		var err error
		switch settingKeys[which] {
		case keyKeep:
			r.Keep, err = appendRange(r.Keep, item)
		case keyMasquerade:
			r.Masquerade, err = appendRange(r.Masquerade, item)
		case keySNATTo:
			r.SNATTo, err = appendSource(r.SNATTo, item)
		case keyGateway:
			err = r.setGateway(item)
		default:
			err = r.setInterface(item)
		}
		if err == nil && r.Gateway != "" && len(r.SNATTo) > 0 {
			err = errors.New("ask for a source address or for a gateway, not for both")
		}
		if err == nil && r.Gateway != "" && r.Interface != "" {
			err = errors.New("ask for an interface or for a gateway, not for both")
		}
		if err != nil {
			return badValue(requestOrigin(), keys[which], item, err.Error())
		}
		if len(r.Keep)+len(r.Masquerade) > maxRequestRanges {
			return invalid(requestOrigin(), fmt.Sprintf("%s: more than %d ranges", keys[which], maxRequestRanges), "ask for fewer, wider ranges")
		}
	}
	return nil
}

func appendRange(prefixes []netip.Prefix, item string) ([]netip.Prefix, error) {
	more, _, err := parseRange(item)
	return append(prefixes, more...), err
}

// appendSource keeps to one address of each family.
func appendSource(sources []netip.Addr, item string) ([]netip.Addr, error) {
	addr, err := parseSourceAddress(item)
	if err != nil || slices.Contains(sources, addr) {
		return sources, err
	}
	if i := slices.IndexFunc(sources, func(other netip.Addr) bool { return other.Is4() == addr.Is4() }); i >= 0 {
		return sources, fmt.Errorf("ask for one address of each family; %s is asked for already", sources[i])
	}
	return append(sources, addr), nil
}

func (r *Request) setGateway(item string) error {
	name, err := parseGatewayName(item)
	if err == nil && r.Gateway != "" && r.Gateway != name {
		return fmt.Errorf("ask for one gateway; %s is asked for already", r.Gateway)
	}
	r.Gateway = name
	return err
}

func (r *Request) setInterface(item string) error {
	name, err := parseUplink(item)
	if err == nil && r.Interface != "" && r.Interface != name {
		return fmt.Errorf("ask for one interface; %s is asked for already", r.Interface)
	}
	r.Interface = name
	return err
}

// IsZero reports whether nothing is asked for.
func (r Request) IsZero() bool {
	return len(r.Keep)+len(r.Masquerade)+len(r.SNATTo)+len(r.Gateway)+len(r.Interface) == 0
}

func (r Request) lists() policy.Lists {
	ranges := func(prefixes []netip.Prefix) (out []policy.Range) {
		for _, prefix := range prefixes {
			out = append(out, policy.Range{Prefix: prefix, Origin: requestOrigin()})
		}
		return out
	}
	return policy.Lists{Keep: ranges(r.Keep), Masquerade: ranges(r.Masquerade)}
}

func (r Request) snat() (entries []policy.SNAT) {
	for _, addr := range r.SNATTo {
		entries = append(entries, policy.SNAT{To: addr, Interface: r.Interface, Layer: policy.RequestLayer, Origin: requestOrigin()})
	}
	// A family that has no address of its own must not leave by another link.
	if r.Interface != "" && len(r.SNATTo) < 2 {
		entries = append(entries, policy.SNAT{Interface: r.Interface, Layer: policy.RequestLayer, Origin: requestOrigin()})
	}
	if r.Gateway != "" {
		entries = append(entries, policy.SNAT{Gateway: r.Gateway, Layer: policy.RequestLayer, Origin: requestOrigin()})
	}
	return entries
}

func (a Allowance) check(r Request) error {
	if err := checkWithin(keyKeep, r.Keep, a.Keep); err != nil {
		return err
	}
	if err := checkWithin(keyMasquerade, r.Masquerade, a.Masquerade); err != nil {
		return err
	}
	if r.Gateway != "" && !a.allowsGateway(r.Gateway) {
		return invalid(requestOrigin(), "gateway "+quote(r.Gateway)+" is not in allowRequests.gateways", "ask for one that is, or have the node's operator add it")
	}
	if r.Interface != "" && !slices.ContainsFunc(a.Interfaces, func(allowed AllowedInterface) bool { return allowed.Name == r.Interface }) {
		return invalid(requestOrigin(), "interface "+quote(r.Interface)+" is not in allowRequests.interfaces", "ask for one that is, or have the node's operator add it")
	}
	var sources []netip.Prefix
	for _, addr := range r.SNATTo {
		sources = append(sources, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return checkWithin(keySNATTo, sources, a.SNATTo)
}

func checkWithin(key string, asked, allowed []netip.Prefix) error {
	if len(asked) == 0 {
		return nil
	}
	var builder netipx.IPSetBuilder
	for _, prefix := range allowed {
		builder.AddPrefix(prefix)
	}
	set, _ := builder.IPSet() // an invalid prefix is left out, and so allows nothing
	for _, prefix := range asked {
		if isStandIn(prefix) && !slices.Contains(allowed, prefix) || !isStandIn(prefix) && !set.ContainsPrefix(prefix) {
			text := showRange(prefix)
			if prefix.IsSingleIP() && key == keySNATTo {
				text = prefix.Addr().String()
			}
			return invalid(requestOrigin(), fmt.Sprintf("%s %q is outside allowRequests.%s", key, text, key),
				"ask for less, or have the node's operator widen allowRequests")
		}
	}
	return nil
}

func requestOrigin() policy.Origin { return policy.Origin{File: RequestOrigin} }

func hasPrefixFold(text, prefix string) bool {
	return len(text) >= len(prefix) && strings.EqualFold(text[:len(prefix)], prefix)
}
