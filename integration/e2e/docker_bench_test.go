//go:build e2e && bench

package e2e_test

import (
	"bufio"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"ip-masq/integration/e2e/harness"
)

// The policy is in force at the commit that lets the container's address out of the hold, which follows that of its rules.
var _ = It("Docker's policy is in force within 100 ms of its event", Label("bench"), func() {
	const starts, target = 30, 100 * time.Millisecond
	h := newDockerHost("")
	h.install(dockerPolicy)
	h.run("first", harness.Internet)
	h.awaitRecords(1)

	type commit struct {
		at   time.Time
		text string
	}
	commits := make(chan commit, 1<<16)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	monitor := h.Command(ctx, "stdbuf", "--output=L", "nft", "monitor", "new", "elements")
	output, err := monitor.StdoutPipe()
	Expect(err).NotTo(HaveOccurred())
	Expect(monitor.Start()).To(Succeed())
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			commits <- commit{time.Now(), lines.Text()}
		}
	}()
	time.Sleep(time.Second)

	released := map[string]time.Time{}
	for i := range starts {
		name := fmt.Sprint("job-", i)
		h.run(name, harness.Internet, asksFor22)
		var c commit
		Eventually(commits, "1m", "1ms").Should(Receive(&c, Satisfy(func(c commit) bool {
			return strings.Contains(c.text, "known4") && strings.Contains(c.text, fmt.Sprintf(" 172.17.0.%d ", i+3))
		})))
		released[name] = c.at
		time.Sleep(300 * time.Millisecond)
	}
	// Docker takes --until in whole seconds, which could leave out the last start.
	time.Sleep(time.Second)
	var delays []time.Duration
	events := h.Run("docker", "events", "--since=1h", "--until=0s", "--filter=event=start", "--format={{.Actor.Attributes.name}} {{.TimeNano}}")
	for line := range strings.Lines(events) {
		name, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		nanoseconds, err := strconv.ParseInt(text, 10, 64)
		Expect(err).NotTo(HaveOccurred())
		if at, found := released[name]; found {
			delays = append(delays, at.Sub(time.Unix(0, nanoseconds)))
			h.expectFirstSeenAs(name, "192.0.2.22")
		}
	}
	Expect(delays).To(HaveLen(starts))
	slices.Sort(delays)
	fmt.Printf("\nFrom Docker's start event until the policy is in force, of %d starts: median %v, worst %v; target %v\n",
		starts, delays[starts/2].Round(time.Millisecond), delays[starts-1].Round(time.Millisecond), target)
	Expect(delays[starts-1]).To(BeNumerically("<=", target))
})
