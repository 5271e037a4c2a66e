package docker

import (
	"cmp"
	"fmt"

	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/hold"
	"ip-masq/pkg/internal/tools/doctor"
)

// Examine asks the kernel and not dockerd, which a connection might start.
func (e *Engine) Examine(node *inventory.Snapshot) (findings []doctor.Finding) {
	add := func(level doctor.Level, message, remedy string) {
		findings = append(findings, doctor.Finding{Level: level, Check: "docker", Message: message, Remedy: remedy})
	}
	socket, err := installedSocket()
	switch {
	case err != nil:
		add(doctor.Fault, err.Error(), "ip-masq install --docker")
		return findings
	case socket == "" && e.Found():
		add(doctor.Warning, "Docker runs on this node, and its containers do not use ip-masq", "ip-masq install --docker")
		return findings
	case socket == "":
		return nil
	}
	if !hasWatcher() {
		add(doctor.Fault, noWatcher, startWatcher)
	}
	s, census, known := readState(), links.Kernel{}.Census(), recorded(node)
	kernel := new(hold.Kernel)
	defer kernel.Close()
	policy, senders, badPolicy := wantedHold(node, s, census)
	holds, unread := kernel.Holds(policy, senders)
	if err := cmp.Or(census.Fault, badPolicy, unread); err != nil {
		add(doctor.Fault, err.Error(), "ip-masq sync")
	} else if !holds {
		add(doctor.Fault, "the nftables tables "+hold.Table+" are missing or out of date, so a new container may leave with a wrong source", "ip-masq sync")
	}
	for _, veth := range s.ports(census) {
		reason, isHeld := s.Held[veth.Name]
		switch {
		case known[veth.Name] != nil:
		case isHeld:
			add(doctor.Fault, reason, "# fix that, or the container's labels; then\nip-masq sync")
		case s.isEarlier(veth.Name):
			add(doctor.Warning, fmt.Sprintf("the container behind %s, on one of Docker's bridges, has no policy", veth.Name), "ip-masq install --docker")
		default:
			add(doctor.Fault, fmt.Sprintf("the container behind %s, on one of Docker's bridges, is held: Docker has not said which one it is", veth.Name), "ip-masq sync")
		}
	}
	for _, fault := range lostExemptions(node) {
		add(doctor.Fault, fault, "# choose one of those and restart Docker, or take the ranges out of the policy for this network")
	}
	if len(findings) == 0 {
		add(doctor.OK, "ip-masq sync --watch follows Docker at "+words.Quote(socket)+", and new containers are held until it knows them", "")
	}
	return findings
}
