package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"ip-masq/integration/lab"
)

// kind is a way through ADD.
type kind int

const (
	usualAdd kind = iota
	firstWithPolicy
	withHostPort
	throughWrapper
	// slowest has all that can slow an ADD, short of a boot's first and of a dead container.
	slowest
	sweeping
)

// step returns what times one ADD of a kind, and its DEL.
func (b *bench) step(n ourNode, k kind, t *timings) func() {
	add, del := n.pod.Call("ADD", n.network), n.pod.Call("DEL", n.network)
	pair := func(add lab.Call) {
		adding, deleting := n.Command(add), n.Command(del)
		t.add = append(t.add, milliseconds(n.Exec(adding)))
		if k == slowest {
			// Or the DEL would sweep.
			check(n.LetTimePass(0))
		}
		t.del = append(t.del, milliseconds(n.Exec(deleting)))
	}
	withNewPolicy := func(asking lab.Call) lab.Call {
		asking.Args += fmt.Sprintf(";IP_MASQ_NON_MASQUERADE_CIDRS=172.16.%d.%d/32", len(t.add)/256, len(t.add)%256)
		return asking
	}
	switch k {
	case firstWithPolicy:
		return func() { pair(withNewPolicy(add)) }
	case withHostPort, slowest:
		// With the pod's address, the next usual ADD would have to look for this one's port.
		server := must(n.RunContainer(fmt.Sprint("server-", k), n.network))
		add, del = server.Call("ADD", n.network), server.Call("DEL", n.network)
		check(n.Plugin(del).Err())
		own := published{server.ID, server.V4(), 443}
		return func() {
			restore(n.Node, "nat", own.rules())
			call := own.into(add)
			if k == slowest {
				check(n.LetTimePass(2 * time.Hour))
				must(n.Run("rm", lab.DataDir+"/ports.cache"))
				call = withNewPolicy(call)
			}
			settle()
			pair(call)
			restore(n.Node, "nat", own.removal())
		}
	case throughWrapper:
		wrapped := bridgeCall{filepath.Join(n.wrapperDir(), "bridge"), masqueradingBridge(lab.NFT.Name)}
		return b.addedTo(n.Node, wrapped, t)
	case sweeping:
		return func() {
			check(n.ForgetSweeps())
			pair(add)
		}
	}
	return func() { pair(add) }
}

// bridgeCall is a program that acts as bridge, and its configuration.
type bridgeCall struct {
	program string
	conf    lab.Config
}

// addedTo returns what samples a call, less the real bridge's with no ipMasq.
func (b *bench) addedTo(node *lab.Node, with bridgeCall, t *timings) func() {
	pod, without := must(node.NewContainer("newcomer")), bridgeCall{b.program("plugins/bridge"), bridge()}
	timeOf := func(verb string, c bridgeCall) float64 {
		network := lab.NewNetwork(networkName, c.conf)
		call := pod.Call(verb, network)
		call.Input = network.Input("bridge")
		command := node.Command(call)
		command.Args[0] = c.program
		return milliseconds(node.Exec(command))
	}
	return func() {
		add, del := timeOf("ADD", without), timeOf("DEL", without)
		// Both start from rest, or the second would find the caches warm.
		settle()
		t.add = append(t.add, timeOf("ADD", with)-add)
		t.del = append(t.del, timeOf("DEL", with)-del)
	}
}

func (n ourNode) wrapperDir() string { return filepath.Join(n.Dir, "wrapper") }

// addThroughWrapper adds containers as Nomad does. They are plugged in already,
// so a script stands for each real plugin.
func (n ourNode) addThroughWrapper(containers []*lab.Container) {
	scripts := filepath.Join(n.Dir, "scripts")
	check(os.Mkdir(n.wrapperDir(), 0o755))
	check(os.Mkdir(scripts, 0o755))
	network := lab.NewNetwork(networkName, masqueradingBridge(lab.NFT.Name), lab.Config{"type": "firewall", "backend": "iptables"}, lab.Portmap())
	runForEach := func(name string) {
		link := filepath.Join(n.wrapperDir(), name)
		check(os.Symlink(n.Binary, link))
		check(os.WriteFile(filepath.Join(scripts, name), []byte("#!/bin/sh\nprintf %s \"$RESULT\"\n"), 0o755))
		for i, c := range containers {
			call := c.Call("ADD", network)
			call.Env = []string{"CNI_PATH=" + scripts, "RESULT=" + string(must(json.Marshal(c.Result)))}
			if call.Input = network.Input(name); name != "bridge" {
				call.Input["prevResult"] = c.Result
			}
			if name == "portmap" {
				call = otherPort(i).into(call)
			}
			command := n.Command(call)
			command.Args[0] = link
			check(n.Exec(command).Err())
		}
	}
	runForEach("bridge")
	fillAsFirewall(n.Node, len(containers))
	runForEach("firewall")
	fillAsPortmap(n.Node, len(containers))
	runForEach("portmap")
}
