package main

import "slices"

// launch starts a container on a free address, and most on a port if it is free.
func (wk *worker) launch(s *slot) error {
	// host-local refuses an ID that has a lease.
	if s.leaked {
		if err := wk.releaseLeases(s.address); err != nil {
			return err
		}
		s.leaked = false
	}
	free := slices.DeleteFunc(slices.Clone(wk.addresses), func(address int) bool {
		return slices.ContainsFunc(wk.slots, func(s *slot) bool { return (s.container != nil || s.leaked) && s.address == address })
	})
	address := free[wk.random.IntN(len(free))]
	port := wk.ports[wk.random.IntN(len(wk.ports))]
	if s.port != noPort && wk.random.IntN(2) == 0 {
		port = s.port // a job's static port
	}
	if wk.ownerOf(port) != nil || wk.random.IntN(4) == 0 {
		port = noPort
	}

	if wk.orphanedAddresses[address] != "" {
		wk.reusedAddresses.Add(1)
	}
	if wk.orphanedAddresses[s.address] == s.id && s.address != address {
		wk.movedIDs.Add(1)
	}
	if id := wk.orphanedPorts[port]; id != "" && id != s.id {
		wk.reusedPorts.Add(1)
	}
	delete(wk.orphanedAddresses, address)
	delete(wk.orphanedPorts, port)
	wk.note("%s starts at .%d, port %d", s.id, address, port)
	return wk.start(s, address, port)
}

// vanish ends a container with no DEL, and half the time leaves its leases.
func (wk *worker) vanish(s *slot) error {
	wk.vanishings.Add(1)
	// A runtime that saw an ADD fail undoes what it can.
	if s.policy == nil {
		if err := wk.unpublish(s); err != nil {
			return err
		}
	}
	wk.orphan(s)
	if s.leaked = wk.random.IntN(2) == 0; s.leaked {
		wk.leakedLeases.Add(1)
	}
	return wk.stop(s)
}

func (wk *worker) orphan(s *slot) {
	wk.orphanedAddresses[s.address] = s.id
	if s.published && s.port != noPort {
		wk.orphanedPorts[s.port] = s.id
	}
}

// stop ends a container without a word to ip-masq or portmap.
func (wk *worker) stop(s *slot) error {
	wk.note("%s ends; its leases stay: %t", s.id, s.leaked)
	c := s.container
	s.container, s.policy = nil, nil
	if err := c.Kill(); err != nil || s.leaked {
		return err
	}
	return wk.releaseLeases(s.address)
}

// loseAll is a reboot, as the model sees it.
func (wk *worker) loseAll(rulesSaved bool) {
	wk.note("reboot; rules saved: %t", rulesSaved)
	for _, s := range wk.slots {
		if s.container != nil && rulesSaved {
			wk.orphan(s)
		}
		s.container, s.policy, s.leaked = nil, nil, false
	}
}
