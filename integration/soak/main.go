// Soak runs seeded random operations on a throwaway node from many workers, and
// checks them against a model while long-lived containers keep connecting. The
// seed fixes each worker's choices, but not how the workers interleave.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"ip-masq/integration/lab"
)

type options struct {
	operations, kills int64
	upsets            int64
	workers           int
	seed              uint64
	gateways          bool
}

// Each worker takes four addresses of one /24.
const maxWorkers = 60

func main() {
	var o options
	flag.Int64Var(&o.operations, "operations", 10000, "operations on each back end, at least")
	flag.Int64Var(&o.kills, "kills", 1000, "calls among them that kill -9 ends early, at least")
	flag.IntVar(&o.workers, "workers", 16, "workers that run at once")
	flag.Uint64Var(&o.seed, "seed", 1, "seed of the random choices")
	only := flag.String("backend", "", "nftables, iptables-nft or iptables-legacy (default: each in turn)")
	noComments := flag.Bool("no-comments", false, "run as where iptables has no comment match")
	flag.BoolVar(&o.gateways, "gateways", false, "add policies with gateways and an interface, on nftables alone")
	flag.Int64Var(&o.upsets, "upsets", 200, "with -gateways: changes of role, flushes and lost addresses in a fleet under traffic")
	flag.Parse()
	if o.gateways {
		*only, policies = lab.Nftables.Name, append(policies, gatewayPolicies...)
	}

	backends := slices.DeleteFunc(slices.Clone(lab.Backends), func(b lab.Backend) bool { return *only != "" && b.Name != *only })
	if len(backends) == 0 || flag.NArg() > 0 || o.operations < 1 || o.kills < 0 || o.workers < 1 || o.workers > maxWorkers {
		fmt.Fprintf(os.Stderr, "soak: use a listed back end, 1 to %d workers and at least one operation\n", maxWorkers)
		flag.Usage()
		os.Exit(2)
	}
	// An interrupted run still removes its node.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if o.gateways {
		fleet, err := soakFleet(ctx, o)
		fmt.Printf("a fleet, seed %d\n%s", o.seed, fleet)
		exitOn(err)
		fmt.Println("  no chosen packet left directly, and each container reached the server again after each step")
	}
	for _, backend := range backends {
		backend.NoComments = *noComments
		started := time.Now()
		counts, err := soak(ctx, backend, o)
		fmt.Printf("%s, seed %d, %d workers, %s\n%s", backend.Name, o.seed, o.workers, time.Since(started).Round(time.Second), counts)
		exitOn(err)
		fmt.Println("  no port led to the wrong container; no wrong source or dead port outside a flush or restore; no rule, device, route or record left")
	}
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak: FAILED:", err)
		os.Exit(1)
	}
}
