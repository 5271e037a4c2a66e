// Package docker is the way in for Docker, which has no CNI. The watcher follows dockerd's
// public API, and until it knows a container, the kernel holds what could have a wrong source.
package docker

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/linux/links"
	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/hold"
	"ip-masq/pkg/internal/store/nodelock"
	"ip-masq/pkg/internal/store/revisions"
	"ip-masq/pkg/internal/tools/engines"
	"ip-masq/pkg/internal/tools/install"
)

const (
	startWatcher = "systemctl enable --now ip-masq"
	noWatcher    = "no \"ip-masq sync --watch\" is running, so Docker's new containers get no rules of their own, and may be held"
)

// Engine is Docker, for install, uninstall and doctor.
type Engine struct {
	// lock is kept from Hook to the command's end, so that no watcher adopts the running containers first.
	lock *nodelock.Lock
}

// Name implements install.Engine.
func (*Engine) Name() names.Engine { return names.Docker }

// Found implements install.Engine.
func (*Engine) Found() bool {
	socket, _ := installedSocket()
	return socket != "" || len(daemons()) > 0 && links.Find("docker0") != links.Link{}
}

// connect refuses a Docker whose containers we cannot serve.
func connect(ctx context.Context) (*api, error) {
	socket, err := chosenSocket()
	if installed, _ := installedSocket(); installed != "" && os.Getenv("DOCKER_HOST") == "" {
		socket = installed
	}
	if err != nil {
		return nil, err
	}
	if len(daemons()) == 0 {
		return nil, fmt.Errorf("%w; start it, and run this again", errNotRunning)
	}
	a := newAPI(socket)
	info, err := get[struct{ SecurityOptions []string }](ctx, a, "/info")
	if slices.Contains(info.SecurityOptions, "name=rootless") {
		return nil, fmt.Errorf("the Docker at %s is rootless, and its containers are out of this node's sight; use one that runs as root", socket)
	}
	return a, err
}

// Running implements install.Engine. Once we are installed it lists only those that ran
// before that. The others are the watcher's, which does not drop a request that is refused.
func (*Engine) Running() (running []engines.Attachment, err error) {
	ctx := context.Background()
	a, err := connect(ctx)
	if err != nil {
		return nil, err
	}
	census, s := links.Kernel{}.Census(), readState()
	all, err := get[[]network](ctx, a, "/networks")
	if err = errors.Join(err, census.Fault); err != nil {
		return nil, err
	}
	s.takeNetworks(all)
	installed, _ := installedSocket()
	veths := slices.DeleteFunc(s.ports(census), func(v links.Veth) bool { return installed != "" && !s.isEarlier(v.Name) })
	senders, err := describe(ctx, a, all, census, veths)
	if err != nil {
		return nil, err
	}
	kernel := new(hold.Kernel)
	defer kernel.Close()
	// A dry run without root cannot tell. It adopts nobody.
	if err := noteShut(kernel, new(backend.Probes), senders); err != nil && !errors.Is(err, os.ErrPermission) {
		return nil, err
	}
	for _, sender := range senders {
		running = append(running, sender.Attachment)
	}
	return running, nil
}

// Hook implements install.Engine.
func (e *Engine) Hook(in install.Installer) error {
	ctx := context.Background()
	a, err := connect(ctx)
	if err != nil {
		return err
	}
	installed, err := installedSocket()
	if err != nil {
		return err
	}
	if !in.DryRun {
		if e.lock, err = nodelock.Take(folder, "install --docker"); err != nil {
			return err
		}
	}
	r := round{api: a, depth: everyone, kernel: new(hold.Kernel), log: in.Log, sparesEarlier: true}
	defer r.kernel.Close()
	if installed != a.socket {
		err = in.Change(fmt.Sprintf("Following Docker at %s, and holding its new containers until they are known", a.socket),
			func() error { return begin(ctx, &r, installed == "") })
	}
	if err != nil || in.DryRun {
		return err
	}
	faults, err := r.run(ctx)
	if err != nil && installed == "" {
		return errors.Join(err, removeFolder(), r.kernel.Remove())
	}
	for _, fault := range faults {
		err = errors.Join(err, errors.New(fault))
	}
	if err != nil {
		return err
	}
	if !awaitWatcher() {
		in.Report.Warn("For now " + noWatcher + ". Run: " + startWatcher)
	}
	return e.warnOfLostExemptions(in, r.node.Host().Revisions)
}

// warnOfLostExemptions is about the containers that install is about to adopt.
func (e *Engine) warnOfLostExemptions(in install.Installer, policies *revisions.Store) error {
	running, err := e.Running()
	if err != nil {
		return err
	}
	rev, err := policies.LastGood(names.Docker.DefaultNetwork())
	if err != nil {
		return err
	}
	said := map[string]bool{}
	for _, a := range running {
		request, _ := a.Request() // the adoption tells of a bad one
		request.Container.RepliesDropped = false
		if p, _ := rev.Settings.Policy(request.Container); a.RepliesDropped && exempts(p) && !said[a.Network] {
			said[a.Network] = true
			in.Report.Warn(lostExemption(a.Network))
		}
	}
	return nil
}

// begin notes who is there already before it writes the marker, so that the hold never takes a running container.
func begin(ctx context.Context, r *round, isFirst bool) error {
	all, err := get[[]network](ctx, r.api, "/networks")
	if err != nil {
		return err
	}
	s, census := readState(), links.Kernel{}.Census()
	s.takeNetworks(all)
	if isFirst {
		s.Earlier = sendersIn(census, s.ports(census))
	}
	if err := s.save(); err != nil {
		return err
	}
	return atomicfile.WriteSynced(Marker, []byte(r.api.socket+"\n"))
}

func sendersIn(census links.Census, veths []links.Veth) (senders []hold.Sender) {
	behind := map[links.Namespace][]netip.Prefix{}
	for addr, holders := range census.Holders {
		for _, holder := range holders {
			behind[holder] = append(behind[holder], netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	for _, veth := range veths {
		senders = append(senders, hold.Sender{Veth: veth.Name, Addresses: behind[veth.Far]})
	}
	return senders
}

// awaitWatcher gives a running one the time to notice the marker.
func awaitWatcher() bool {
	const patience, step = 2 * time.Second, 50 * time.Millisecond
	for start := time.Now(); !hasWatcher() && time.Since(start) < patience; {
		time.Sleep(step)
	}
	return hasWatcher()
}

// Unhook implements install.Engine.
func (*Engine) Unhook(in install.Installer) error {
	kernel := new(hold.Kernel)
	defer kernel.Close()
	if _, err := os.Stat(folder); errors.Is(err, os.ErrNotExist) {
		if in.DryRun {
			return nil
		}
		return kernel.Remove()
	}
	return in.Change("No longer following Docker or holding its new containers", func() error {
		lock, err := nodelock.Take(folder, "uninstall --docker")
		if err != nil {
			return err
		}
		defer lock.Release()
		// The marker goes last, so that a killed command leaves a hold only with someone to lift it.
		if err := kernel.Remove(); err != nil {
			return err
		}
		return removeFolder()
	})
}

func removeFolder() error { return os.RemoveAll(folder) }
