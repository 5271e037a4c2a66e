// Package podman is the way in for podman 5: the binary under netavark's name, which runs
// the real one, and what install and doctor need to put it there and check it.
package podman

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/linux/sockets"
	"ip-masq/pkg/internal/store/logging"
	"ip-masq/pkg/internal/tools/engines"
)

// Name is the one under which podman runs the wrapper.
const Name = "netavark"

// Main answers podman's call and returns the exit status.
func Main(args []string) int {
	answer, err := wrap(args)
	if err != nil {
		// podman refuses an error with any other field.
		text, _ := json.Marshal(map[string]string{"error": "ip-masq: " + err.Error()})
		answer = outcome{stdout: append(text, '\n'), status: 1}
	}
	_, _ = os.Stdout.Write(answer.stdout) // nobody else is there to tell
	return answer.status
}

func wrap(args []string) (outcome, error) {
	path, err := findReal()
	if err != nil {
		return outcome{}, err
	}
	cmd, unknown := parseCommand(args)
	if cmd.verb == "" {
		return outcome{}, syscall.Exec(path, append([]string{path}, args...), os.Environ())
	}
	stdin, err := io.ReadAll(os.Stdin)
	if err != nil {
		return outcome{}, err
	}
	w := wrapper{real: netavark{path, args, stdin}, namespace: cmd.namespace}
	if unknown == nil {
		w.call, unknown = parseInput(stdin, cmd.namespace)
	}
	if cmd.verb == setupVerb {
		notePassed(cmd.namespace, unknown, w.ignored)
	}
	if len(w.attachments) == 0 {
		return w.real.run()
	}
	w.node = node.On(inventory.NewHost(config.DefaultDataDir, logging.ForPlugin(logging.Destination{})))
	if cmd.verb == setupVerb {
		return w.setup()
	}
	return w.teardown()
}

// wrapper is one setup or teardown.
type wrapper struct {
	call
	real      netavark
	namespace string
	node      *node.Node
}

// setup makes the rules before the interfaces: a running container that is
// connected to a network sends by it at once, and a flow keeps its first source.
func (w wrapper) setup() (outcome, error) {
	for i, a := range w.attachments {
		a.AwaitsLink = true
		if err := engines.Add(w.node, a); err != nil {
			w.remove(w.attachments[:i])
			return outcome{}, err
		}
	}
	answer, err := w.real.run()
	if err != nil || answer.status != 0 {
		w.remove(w.attachments)
		return answer, err
	}
	for _, a := range w.attachments {
		if err := w.link(a); err != nil {
			return outcome{}, errors.Join(err, w.undo())
		}
	}
	return answer, nil
}

// link finds the veth, which netavark does not report.
func (w wrapper) link(a engines.Attachment) (err error) {
	a.Interface.HostLink, err = links.PeerOf(w.namespace, a.IfName)
	if err != nil {
		return err
	}
	done, err := w.node.Link(a.Names(), a.Interface.HostLink)
	if done || err != nil {
		return err
	}
	return engines.Add(w.node, a)
}

// undo is needed since podman sends no teardown after a setup that failed, and the published ports would stay.
func (w wrapper) undo() error {
	answer, err := w.real.withVerb(teardownVerb).run()
	w.remove(w.attachments)
	if err == nil && answer.status != 0 {
		return fmt.Errorf("netavark's teardown failed too: %s", answer.stdout)
	}
	return err
}

// teardown removes the rules last, so that the container at no time sends without them.
func (w wrapper) teardown() (outcome, error) {
	if sockets.UsageOf(w.namespace).InUse {
		for _, a := range w.attachments {
			_ = w.node.Unlink(a.Names()) // the DEL logs what is amiss, and nothing may stop a teardown
		}
	}
	answer, err := w.real.run()
	failed := err != nil || answer.status != 0
	for _, a := range w.attachments {
		if !failed || !w.isConnected(a) {
			w.node.Del(a.Names(), w.namespace)
		}
	}
	return answer, err
}

func (w wrapper) isConnected(a engines.Attachment) bool {
	_, err := links.PeerOf(w.namespace, a.IfName)
	return err == nil
}

func (w wrapper) remove(attachments []engines.Attachment) {
	for _, a := range attachments {
		w.node.Del(a.Names(), w.namespace)
	}
}
