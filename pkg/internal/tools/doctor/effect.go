package doctor

import "fmt"

// checkEffect warns, as validate does, of settings that can decide no connection. It also finds those that validate refuses.
func (e *exam) checkEffect() {
	const check, most = "policy", 10
	for _, n := range e.Networks {
		if n.Fault != nil {
			continue
		}
		flaws := n.Current.Settings.Flaws()
		for _, flaw := range flaws[:min(len(flaws), most)] {
			e.add(Fault, check, fmt.Sprintf("network %s: %v", n.Name, flaw), e.edit(n.Name, flaw.Origin))
		}
		warnings := n.Current.Settings.Ineffective(nil) // a range in this node's subnet may be meant for other nodes
		for _, warning := range warnings[:min(len(warnings), most)] {
			e.add(Warning, check, fmt.Sprintf("network %s: %s", n.Name, warning), e.edit(n.Name, warning.Origin))
		}
		if len(warnings) > most {
			e.add(Warning, check, fmt.Sprintf("network %s has %s with no effect", n.Name, count(len(warnings)-most, "more setting")), "ip-masq validate")
		}
	}
}
