package gateways_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	. "ip-masq/integration/fixture"
	"ip-masq/integration/lab"
)

// servers returns some destinations on port 22, half in each family.
func servers(count int) (all []string) {
	for i := range count / 2 {
		all = append(all, fmt.Sprintf("198.51.100.%d:22", 10+i), fmt.Sprintf("[2001:db8:5::%x]:22", 10+i))
	}
	return all
}

// exitsInUse returns, for each of many servers, the family and the exit, as "v4:1".
func exitsInUse(c *lab.Container, timeout time.Duration) (exits []string, err error) {
	for _, to := range servers(48) {
		exit, err := ExitTo(c, lab.Flow{To: to, Timeout: timeout})
		if err != nil {
			return nil, err
		}
		family := map[bool]string{false: "v4", true: "v6"}[strings.HasPrefix(to, "[")]
		if used := fmt.Sprintf("%s:%d", family, exit); !slices.Contains(exits, used) {
			exits = append(exits, used)
		}
	}
	return exits, nil
}

// expectNoWay proves that none of some flows gets an answer.
func expectNoWay(c *lab.Host, destinations ...string) {
	GinkgoHelper()
	answers := make(chan string, 2*len(destinations))
	var probes sync.WaitGroup
	for _, to := range destinations {
		for _, protocol := range []string{lab.TCP, lab.UDP} {
			if protocol == lab.UDP && strings.HasSuffix(to, ":443") {
				continue // no entry has that
			}
			probes.Go(func() {
				if answer, err := c.Probe(lab.Flow{Protocol: protocol, To: to, Timeout: NoAnswer}); err == nil {
					answers <- fmt.Sprintf("%s to %s was seen as %s", protocol, to, answer.Source)
				}
			})
		}
	}
	probes.Wait()
	Expect(answers).NotTo(Receive())
}

// applyRemedies pastes what doctor prints for one of its checks.
func applyRemedies(n *lab.Node, check string) {
	GinkgoHelper()
	var report struct {
		Findings []struct {
			Check, Remedy string
		}
	}
	Expect(json.Unmarshal([]byte(n.Tool("doctor", "--json").Stdout), &report)).To(Succeed())
	var commands []string
	for _, f := range report.Findings {
		if f.Check == check && f.Remedy != "" {
			commands = append(commands, f.Remedy)
		}
	}
	Expect(commands).NotTo(BeEmpty(), "%s", n.Tool("doctor").Stdout)
	OnEach(strings.Join(commands, "\n"), n)
}
