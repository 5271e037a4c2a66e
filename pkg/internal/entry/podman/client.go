package podman

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/tools/engines"
	"ip-masq/pkg/internal/tools/install"
)

// ask runs podman and reads its JSON. The wrapper must never call it: podman holds its locks meanwhile.
func ask[T any](args ...string) (answer T, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "podman", append([]string{"--remote=false"}, args...)...)
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	stdout, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(stdout, &answer)
	}
	if err != nil {
		return answer, fmt.Errorf("podman %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return answer, nil
}

// info is a part of what podman info prints.
type info struct {
	Host struct {
		NetworkBackend     string
		NetworkBackendInfo struct {
			Path string
			DNS  struct{ Path string }
		}
	}
	Version struct{ Version string }
}

// askInfo refuses a podman that the wrapper cannot serve.
func askInfo() (info, error) {
	if os.Geteuid() != 0 {
		return info{}, errors.New("only root's podman can use ip-masq, and only root can ask it; run this with sudo")
	}
	i, err := ask[info]("info", "--format=json")
	if err != nil {
		return i, err
	}
	major, _, _ := strings.Cut(i.Version.Version, ".")
	switch number, _ := strconv.Atoi(major); {
	case i.Host.NetworkBackend != Name:
		return i, fmt.Errorf("this podman's network back end is %q, and not netavark; for CNI, use ip-masq install --all", i.Host.NetworkBackend)
	case number < 5:
		return i, fmt.Errorf(`--podman needs podman 5, and this is %q; upgrade it, or set network_backend = "cni" and use ip-masq install --all`, i.Version.Version)
	}
	return i, nil
}

type listedContainer struct {
	ID      string
	Names   []string
	Pid     int
	IsInfra bool
	PodName string
}

// name is the one that podman sends to netavark.
func (c listedContainer) name() string {
	if c.IsInfra || len(c.Names) == 0 {
		return c.PodName
	}
	return c.Names[0]
}

type inspectedNetwork struct {
	network
	Name       string
	Containers map[string]struct {
		Interfaces map[string]struct {
			Subnets []struct{ IPNet netip.Prefix }
		}
	}
}

// Running implements install.Engine. It rebuilds the call that each container's setup was.
func (Engine) Running() ([]engines.Attachment, error) {
	if _, err := askInfo(); err != nil {
		return nil, err
	}
	containers, err := ask[[]listedContainer]("ps", "--all", "--pod", "--format=json")
	if err != nil {
		return nil, err
	}
	networks, err := inspectNetworks()
	if err != nil {
		return nil, err
	}
	var running []engines.Attachment
	for _, c := range containers {
		if c.Pid == 0 {
			continue
		}
		namespace := fmt.Sprintf("/proc/%d/ns/net", c.Pid)
		attachments, err := c.attachments(networks, namespace)
		// One that has stopped meanwhile is no fault.
		if err != nil && install.Exists(namespace) {
			return nil, fmt.Errorf("container %q: %w", c.name(), err)
		}
		running = append(running, attachments...)
	}
	return running, nil
}

func inspectNetworks() ([]inspectedNetwork, error) {
	listed, err := ask[[]inspectedNetwork]("network", "ls", "--format=json")
	if err != nil {
		return nil, err
	}
	args := []string{"network", "inspect"}
	for _, n := range listed {
		args = append(args, n.Name)
	}
	return ask[[]inspectedNetwork](args...)
}

func (c listedContainer) attachments(networks []inspectedNetwork, namespace string) ([]engines.Attachment, error) {
	in := input{ContainerID: c.ID, ContainerName: c.name(), NetworkInfo: map[string]network{}}
	for _, n := range networks {
		in.NetworkInfo[n.Name] = n.network
		for ifName, link := range n.Containers[c.ID].Interfaces {
			m := membership{Name: n.Name, Interface: ifName}
			for _, s := range link.Subnets {
				m.Addresses = append(m.Addresses, s.IPNet.Addr())
			}
			in.Networks = append(in.Networks, m)
		}
	}
	if len(in.Networks) == 0 {
		return nil, nil
	}
	// No other command shows the options of --network.
	spec, err := ask[struct{ Networks memberships }]("generate", "spec", c.ID)
	if err != nil {
		return nil, err
	}
	for i, m := range in.Networks {
		if j := slices.IndexFunc(spec.Networks, func(created membership) bool { return created.Name == m.Name }); j >= 0 {
			in.Networks[i].Options = spec.Networks[j].Options
		}
	}
	setup, err := in.call(namespace)
	if err != nil {
		return nil, err
	}
	for i, a := range setup.attachments {
		setup.attachments[i].Interface.HostLink, err = links.PeerOf(namespace, a.IfName)
		if err != nil {
			return nil, err
		}
	}
	return setup.attachments, nil
}
