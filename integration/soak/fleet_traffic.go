package main

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ip-masq/integration/lab"
)

func chosenFlows() (flows []lab.Flow) {
	for _, to := range chosenServers {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			flows = append(flows, lab.Flow{Protocol: protocol, To: to, Timeout: 300 * time.Millisecond})
		}
	}
	return flows
}

// keepSending uses each connection for a few seconds, answered or not, so that old ones meet every upset as well as new ones.
func (f *fleet) keepSending(ctx context.Context, m *member, flow lab.Flow) error {
	const lifetime, interval = 4 * time.Second, 40 * time.Millisecond
	for ; ctx.Err() == nil; time.Sleep(interval) {
		conn, err := m.container.Dial(flow)
		if err != nil {
			continue
		}
		for end := time.Now().Add(lifetime); ctx.Err() == nil && time.Now().Before(end); time.Sleep(interval) {
			answer, err := conn.Ask()
			if err != nil {
				continue
			}
			f.answers.Add(1)
			if !f.isFixed(answer.Source.Addr()) {
				return fmt.Errorf("%s %s saw the container of %s as %s", flow.Protocol, flow.To, m.Name, answer.Source)
			}
		}
		_ = conn.Close() // it may have been reset
	}
	return nil
}

func (f *fleet) isFixed(source netip.Addr) bool {
	return slices.ContainsFunc(f.members, func(m *member) bool { return source.String() == m.fixedV4 || source.String() == m.fixedV6 })
}

// awaitService keeps a fleet that drops everything from passing.
func (f *fleet) awaitService() error {
	deadline := time.Now().Add(time.Minute)
	for _, m := range f.members {
		for _, flow := range chosenFlows() {
			_, err := m.container.Probe(flow)
			for ; err != nil && time.Now().Before(deadline); _, err = m.container.Probe(flow) {
				time.Sleep(50 * time.Millisecond)
			}
			if err != nil {
				return fmt.Errorf("%s %s is still out of reach from %s: %w", flow.Protocol, flow.To, m.Name, err)
			}
		}
	}
	return nil
}

func (f *fleet) expectNoLeak() error {
	for _, counter := range f.leaks {
		packets, err := counter.Packets()
		if err != nil {
			return err
		}
		if packets > 0 {
			return fmt.Errorf("%d chosen packets left directly (%s)", packets, counter.Match)
		}
	}
	return nil
}
