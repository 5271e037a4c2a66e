package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"ip-masq/integration/lab"
)

// worker plays the runtime for a few IDs and addresses that no other uses. It
// pairs them at random, so both are reused while the dead still have rules.
type worker struct {
	*world
	random    *rand.Rand
	slots     []*slot
	addresses []int
	// orphaned holds the addresses whose container died with no complete DEL.
	orphaned map[int]bool
	history  []string
}

func newWorker(w *world, number int) *worker {
	const each, firstAddress = 3, 10
	wk := &worker{world: w, random: rand.New(rand.NewPCG(w.wanted.seed, uint64(number))), orphaned: map[int]bool{}}
	for i := range each {
		wk.slots = append(wk.slots, &slot{id: fmt.Sprintf("worker%d-%d", number, i)})
		wk.addresses = append(wk.addresses, firstAddress+each*number+i)
	}
	return wk
}

// step does one random operation, and checks its outcome with a connection.
func (wk *worker) step(mayKill bool) error {
	wk.operations.Add(1)
	s := wk.slots[wk.random.IntN(len(wk.slots))]
	kill := wk.random.IntN(10) < 3 && mayKill
	var err error
	switch dice := wk.random.IntN(200); {
	case dice < 1:
		err = wk.flush(s)
	case dice < 12:
		err = wk.gc(kill)
	case dice < 60:
		err = wk.del(s, kill)
	case dice < 80 && s.container != nil:
		wk.vanishings.Add(1)
		wk.orphaned[s.address] = true
		err = wk.stop(s)
	case dice < 130 && s.container != nil && s.policy != nil:
		wk.checks.Add(1)
		_, err = wk.call(s.container.Call("CHECK", wk.network(s.policy)), false)
	default:
		err = wk.add(s, kill)
	}
	// Any of this worker's containers: a late DEL must not harm a neighbour.
	for _, s := range wk.slots {
		if err == nil && s.container != nil && s.policy != nil {
			err = wk.verify(s, wk.random.IntN(len(destinations)))
		}
	}
	if err != nil {
		return fmt.Errorf("%w\nthis worker's last steps:\n  %s", err, strings.Join(wk.history, "\n  "))
	}
	return nil
}

// add starts a container, or repeats a running one's ADD with another policy.
func (wk *worker) add(s *slot, kill bool) error {
	wk.adds.Add(1)
	if s.container == nil {
		if err := wk.start(s, wk.takeAddress()); err != nil {
			return err
		}
		wk.note("%s starts at %s", s.id, s.container.V4())
	}
	p := policies[wk.random.IntN(len(policies))]
	call := s.container.Call("ADD", wk.network(p))
	if wk.random.IntN(8) == 0 { // host ports make an ADD sweep
		call.Input = call.Input.With(`{"runtimeConfig": {"portMappings": [{"hostPort": 81, "containerPort": 80, "protocol": "tcp"}]}}`)
	}
	done, err := wk.call(call, kill)
	if s.policy = nil; done {
		s.policy = p
	}
	return err
}

func (wk *worker) takeAddress() int {
	free := slices.DeleteFunc(slices.Clone(wk.addresses), func(address int) bool {
		return slices.ContainsFunc(wk.slots, func(s *slot) bool { return s.container != nil && s.address == address })
	})
	address := free[wk.random.IntN(len(free))]
	if wk.orphaned[address] {
		wk.reusedAddresses.Add(1)
		delete(wk.orphaned, address)
	}
	return address
}

// del stops a container. For one that is not running it is a late DEL.
func (wk *worker) del(s *slot, kill bool) error {
	wk.dels.Add(1)
	done, err := wk.call(lab.Call{Verb: "DEL", ContainerID: s.id, IfName: "eth0", Input: wk.network(policies[0]).Input("ip-masq")}, kill)
	if s.policy = nil; err != nil || !done || s.container == nil {
		return err
	}
	s.policy = noRules
	return errors.Join(wk.verify(s, wk.random.IntN(len(destinations))), wk.stop(s))
}

// stop ends a container and frees its lease, without a word to ip-masq.
func (wk *worker) stop(s *slot) error {
	wk.note("%s ends", s.id)
	c := s.container
	s.container, s.policy = nil, nil
	if err := c.Kill(); err != nil {
		return err
	}
	c.NetNS = ""
	return c.Del(wk.bridgeOnly())
}

// gc lists every ID as valid that another worker could be starting.
func (wk *worker) gc(kill bool) error {
	wk.gcs.Add(1)
	var valid []*lab.Container
	list := func(slots []*slot, all bool) {
		for _, s := range slots {
			if all || s.container != nil {
				valid = append(valid, &lab.Container{ID: s.id, IfName: "eth0"})
			}
		}
	}
	list(wk.residents, true)
	for _, other := range wk.workers {
		list(other.slots, other != wk)
	}
	_, err := wk.call(lab.GC(wk.network(policies[0]), valid...), kill)
	return err
}

// flush removes all rules under the other workers' feet. The next ADD, which it
// makes itself, must bring every container's back.
func (wk *worker) flush(s *slot) error {
	wk.flushing.Lock()
	defer wk.flushing.Unlock()
	wk.flushes.Add(1)
	wk.note("flush")
	wk.flushesBegun.Add(1)
	defer wk.flushesOver.Add(1)
	if err := wk.node.Flush(wk.backend); err != nil {
		return err
	}
	wk.operations.Add(1)
	if err := wk.add(s, false); err != nil || s.policy != nil {
		return err
	}
	return errors.New("the first ADD after a flush failed")
}

// settle repeats the ADD of each container whose last call was killed.
func (wk *worker) settle() error {
	for _, s := range wk.slots {
		for s.container != nil && s.policy == nil {
			wk.operations.Add(1)
			if err := wk.add(s, false); err != nil {
				return err
			}
		}
	}
	return nil
}

// call reports whether the plugin ran to its end with success. A failure is an
// error, unless a kill or a flush explains it.
func (wk *worker) call(call lab.Call, kill bool) (done bool, err error) {
	var result lab.Result
	undisturbed := wk.undisturbed(func() {
		var process *lab.Process
		if process, err = wk.node.Start(wk.node.Command(call)); err != nil {
			return
		}
		underLock := kill && killAtRandom(process, wk.random)
		if result = process.Wait(); underLock && result.Code < 0 {
			wk.killsUnderLock.Add(1)
		}
	})
	wk.note("%s %s: exit %d, undisturbed %t %.300s", call.Verb, call.ContainerID, result.Code, undisturbed, failureText(result))
	switch {
	case err != nil || result.Code == 0:
		return err == nil, err
	case kill && result.Code < 0:
		wk.kills.Add(1)
	case undisturbed:
		return false, fmt.Errorf("%s %s: %w", call.Verb, call.ContainerID, result.Err())
	case call.Verb == "CHECK": // rightly fails after a flush
	default:
		wk.unjudgedCalls.Add(1)
	}
	return false, nil
}

func failureText(result lab.Result) string {
	if failure := result.CNIError(); failure != nil {
		return failure.Error()
	}
	return strings.TrimSpace(result.Stderr)
}

func (wk *worker) note(format string, args ...any) {
	const kept = 15
	wk.history = append(wk.history[max(0, len(wk.history)-kept):], fmt.Sprintf(format, args...))
}
