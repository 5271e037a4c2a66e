package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"

	"ip-masq/integration/lab"
)

// worker plays the runtime for a few IDs, addresses and host ports that no other
// uses. It joins them at random, so all are reused while the dead still have rules.
type worker struct {
	*world
	random    *rand.Rand
	slots     []*slot
	addresses []int
	ports     []hostPort
	// These hold what was last used by a container that died with no DEL, with
	// its ID. They serve only the counts.
	orphanedAddresses map[int]string
	orphanedPorts     map[hostPort]string
	history           []string
}

func newWorker(w *world, number int) *worker {
	// The spare address lets a leaked lease stay. Ports are fewer, so that they change hands.
	const ids, addresses, ports, reserved = 3, 4, 2, 10
	wk := &worker{
		world: w, random: rand.New(rand.NewPCG(w.wanted.seed, uint64(number))),
		orphanedAddresses: map[int]string{}, orphanedPorts: map[hostPort]string{},
	}
	for i := range ids {
		wk.slots = append(wk.slots, &slot{id: fmt.Sprintf("worker%d-%d", number, i)})
	}
	for i := range addresses {
		wk.addresses = append(wk.addresses, reserved+addresses*number+i)
	}
	for i := range ports {
		wk.ports = append(wk.ports, firstPort+hostPort(reserved+ports*number+i))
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
	case dice < 2:
		err = wk.restore(s)
	case dice < 8:
		err = wk.sync(mayKill && wk.random.IntN(4) > 0)
	case dice < 18:
		err = wk.gc(kill)
	case dice < 64:
		err = wk.del(s, kill)
	case dice < 84 && s.container != nil:
		err = wk.vanish(s)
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
	for _, p := range wk.ports {
		if err == nil {
			err = wk.verifyOwnPort(p, wk.random.IntN(2) == 0)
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
		if err := wk.launch(s); err != nil {
			return err
		}
	}
	p := policies[wk.random.IntN(len(policies))]
	portmapFirst := wk.random.IntN(2) == 0
	var done bool
	var err error
	undisturbed := wk.undisturbed(func() {
		if portmapFirst {
			err = wk.publish(s)
		}
		if err == nil {
			done, err = wk.call(wk.ourAdd(s, p), kill)
		}
		if done && !portmapFirst {
			err = wk.publish(s)
		}
	})
	if err != nil || !done {
		s.policy, s.published = nil, false
		return err
	}
	// A flush in the middle of portmap's first ADD leaves it half done.
	s.policy, s.published = p, s.published || undisturbed
	// As under a runtime, the container's program starts once its ADD has succeeded.
	return s.container.Listen(lab.Port)
}

// del stops a container. For one that is not running it is a late DEL.
func (wk *worker) del(s *slot, kill bool) error {
	wk.dels.Add(1)
	if err := wk.unpublish(s); err != nil {
		return err
	}
	done, err := wk.call(lab.Call{Verb: "DEL", ContainerID: s.id, IfName: "eth0", Input: wk.network(policies[0]).Input("ip-masq")}, kill)
	if s.policy = nil; err != nil || !done || s.container == nil {
		return err
	}
	s.policy = noRules
	return errors.Join(wk.verify(s, wk.random.IntN(len(destinations))), wk.stop(s))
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

// settle repeats the ADD of each container whose last call was killed or met a flush.
func (wk *worker) settle() error {
	for _, s := range wk.slots {
		for s.container != nil && !s.serving() {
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
	return wk.run(call.Verb, call.ContainerID, wk.node.Command(call), kill)
}

func (wk *worker) run(verb, subject string, command lab.Command, kill bool) (done bool, err error) {
	// Work under the lock takes from under a millisecond to tens of them, and a sync's to hundreds.
	doublings := 8
	if verb == "sync" {
		doublings = 12
	}
	var result lab.Result
	undisturbed := wk.undisturbed(func() {
		var process *lab.Process
		if process, err = wk.node.Start(command); err != nil {
			return
		}
		underLock := kill && killAtRandom(process, wk.random, doublings)
		if result = process.Wait(); underLock && result.Code < 0 {
			wk.killsUnderLock.Add(1)
		}
	})
	wk.note("%s %s: exit %d, undisturbed %t %.300s", verb, subject, result.Code, undisturbed, failureText(result))
	switch {
	case err != nil || result.Code == 0:
		return err == nil, err
	case kill && result.Code < 0:
		wk.kills.Add(1)
		if verb == "sync" {
			wk.killedSyncs.Add(1)
		}
	case undisturbed:
		return false, fmt.Errorf("%s %s: %w", verb, subject, result.Err())
	case verb == "CHECK": // rightly fails after a flush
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
	const kept = 25
	wk.history = append(wk.history[max(0, len(wk.history)-kept):], fmt.Sprintf(format, args...))
}
