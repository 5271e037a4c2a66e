package config

import (
	"cmp"
	"strings"
)

const (
	argPodNamespace, argPodName, argPodUID = "K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_UID"
	argNomadNamespace                      = "NOMAD_NAMESPACE"

	// sourceAnnotation says where kubelet got a pod. It overwrites what the pod's owner wrote there.
	sourceAnnotation = "kubernetes.io/config.source"
)

// PodUID is "" unless the runtime sent one. A Nomad job has none, whatever keys it sets.
func (c Container) PodUID() string {
	if _, nomad := c.Args[argNomadNamespace]; nomad {
		return ""
	}
	return c.Args[argPodUID]
}

// IsPod reports whether selectors can match c.
func (c Container) IsPod() bool { return c.ByName || c.PodUID() != "" }

// HasOnlyPodName reports whether c came with a pod's namespace and name but no UID, as under cri-dockerd.
func (c Container) HasOnlyPodName() bool {
	_, nomad := c.Args[argNomadNamespace]
	return !nomad && c.Args[argPodUID] == "" && c.Args[argPodNamespace] != "" && c.Args[argPodName] != ""
}

// IsStaticPod reports whether kubelet runs c without the API server. Not every
// runtime passes annotations, but the UID that kubelet makes up is a bare hash, and the server's a UUID.
func (c Container) IsStaticPod() bool {
	const hashDigits = 32
	uid := c.PodUID()
	return c.IsPod() && c.Static || len(uid) == hashDigits && strings.Trim(uid, "0123456789abcdef") == ""
}

// MakePod gives a container that does not exist what it needs to count as a pod.
func (c *Container) MakePod() {
	if c.Args == nil {
		c.Args = map[string]string{}
	}
	c.Args[argPodUID] = cmp.Or(c.Args[argPodUID], "any")
}
