package paths

import (
	"fmt"
	"time"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/desired"
)

// Caution is something about the paths that a sync may be unable to mend.
type Caution struct{ Message, Remedy string }

// Cautions is for doctor.
func (k *Keeper) Cautions() (all []Caution, err error) {
	l, kernel := k.Node.State.Paths, k.Kernel.Paths()
	if len(l.Slots()) == 0 {
		return nil, nil
	}
	for _, away := range l.Away {
		all = append(all, Caution{
			fmt.Sprintf("this node has lost the address %s, which its gateway tunnels use; the first sync after %s removes them", away.Address, away.Until.Format(time.RFC3339)),
			"# bring the address back, or wait and run ip-masq sync",
		})
	}
	placement, err := kernel.Placement()
	if err != nil {
		return nil, err
	}
	if len(placement.Crowding) > 0 {
		all = append(all, Caution{
			fmt.Sprintf("no priorities are free for ip-masq's routing rules ahead of %s; a connection meant for a gateway or an interface is dropped if such a rule takes it", words.Summary(placement.Crowding)),
			"# give that rule a priority at least 5 above the one before it, then run ip-masq sync",
		})
	}
	untagged, err := k.untagged()
	if len(untagged) > 0 {
		all = append(all, Caution{
			fmt.Sprintf("there is no kill switch for %s, so if the firewall's rules are flushed, connections meant for a gateway or an interface can leave directly", words.Summary(untagged)),
			"# run ip-masq sync, which adds it or says why it cannot; it needs a veth, and the modules sch_ingress with cls_bpf, or with cls_u32 and act_skbedit",
		})
	}
	return all, err
}

func (k *Keeper) untagged() (who []string, err error) {
	kernel := k.Kernel.Paths()
	live, err := k.Node.Live()
	for _, m := range k.Node.Members(live...) {
		if desired.SteeringOf(m, &k.sets) != nil && (!hasOwnVeth(m) || !kernel.IsTagged(k.tagging(m))) {
			who = append(who, names.ShortID(m.Record.ContainerID))
		}
	}
	for _, t := range kernel.TunnelTaggings(k.Node.State.Paths) {
		if !kernel.IsTagged(t) {
			who = append(who, t.Link.Name)
		}
	}
	return who, err
}
