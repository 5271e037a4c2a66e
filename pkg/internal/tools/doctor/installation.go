package doctor

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
	"ip-masq/pkg/internal/store/records"
	"ip-masq/pkg/internal/tools/install"
)

const installCheck = "install"

// ConflistSurvey is a network in the runtimes' usual folders.
type ConflistSurvey struct {
	conflist.Network
	// DataDir is that of its entry, or of the entry after the meta-plugin that wraps it. It is "" with neither.
	DataDir string
	// Joinable is unset where an entry would do nothing, as on macvlan or in a meta-plugin.
	Joinable bool
	// IPMasq is set if its main plugin masquerades.
	IPMasq  bool
	Flannel bool
	// Copy is set if the file is the agent's copy, whose entry no other program rewrites.
	Copy bool
}

// addInstallation reads what is on disk outside the dataDir.
func (survey *Survey) addInstallation() (err error) {
	in := install.ForThisNode(nil)
	files := in.Layout.Files()
	// An entry after a meta-plugin serves its default network.
	wrappers := slices.DeleteFunc(slices.Clone(files), func(f conflist.File) bool { return !f.Entry().Exists() || f.DelegatesCache() == "" })
	for _, file := range files {
		main := file.Main()
		c := ConflistSurvey{Network: file.Network(), DataDir: dataDirOf(file), IPMasq: main.Masquerades(), Flannel: main.Type() == "flannel"}
		c.Copy = file.IsCopy()
		for _, wrapper := range wrappers {
			if !c.HasEntry && slices.ContainsFunc(wrapper.DefaultNetwork(), file.Is) {
				c.HasEntry, c.DataDir = true, dataDirOf(wrapper)
			}
		}
		c.Joinable = main.Exists() && main.Type() != "loopback" && main.NoEffect() == "" && file.DelegatesCache() == ""
		survey.Conflists = append(survey.Conflists, c)
	}
	survey.Netavark = in.Layout.Podman.UsesNetavark()
	if in.Binary, err = install.OpenBinary("/proc/self/exe"); err != nil {
		return fmt.Errorf("reading this program, to compare the installed copies: %w", err)
	}
	defer in.Binary.Close()
	survey.Copies = in.Copies()
	return nil
}

func dataDirOf(file conflist.File) string {
	if call, err := file.Call(nil); file.Entry().Exists() && err == nil {
		return filepath.Clean(call.DataDir)
	}
	return ""
}

func (e *exam) checkInstallation() {
	e.checkEntries()
	e.checkDataDirs()
	e.checkCopies()
	e.checkWrapper()
	e.checkNetavark()
	inUse := len(e.Networks)+len(e.served()) > 0 || slices.ContainsFunc(e.Conflists, func(c ConflistSurvey) bool { return c.HasEntry })
	if !inUse && !e.hasSaid(installCheck) {
		e.add(Warning, installCheck, "ip-masq is not in use: no conflist in the usual folders has it, and no running container has its rules", e.command("install --dry-run"))
	}
	e.otherwise(installCheck, "no network in use in the usual folders lacks the entry, and no installed copy differs from this program")
}

func (e *exam) checkEntries() {
	for _, c := range e.Conflists {
		known := e.network(c.Name)
		// A meta-plugin keeps a copy of its delegate's file.
		hasEntry := slices.ContainsFunc(e.Conflists, func(other ConflistSurvey) bool { return other.Name == c.Name && other.HasEntry })
		if hasEntry || !c.Joinable || known != nil && known.isWrapped() || known == nil && e.isIdle(c) {
			continue
		}
		lacks := "has no ip-masq entry, so its containers get no policy"
		if known != nil {
			lacks = "has lost its ip-masq entry, so new containers get no policy. If a program rewrites that file, change its source or run the DaemonSet"
		}
		e.add(Warning, installCheck, fmt.Sprintf("network %s (%s) %s", c.Name, c.Path, lacks), e.command("install --conflist "+words.Quote(c.Path)))
	}
}

// isIdle reports whether a network is known to have no container, and is not the
// one that Kubernetes would give the next: the first in its folder.
func (e *exam) isIdle(c ConflistSurvey) bool {
	if e.Census.Fault != nil || !c.Veths || c.Subnets == nil && c.Bridge == "" {
		return false
	}
	isNeighbour := func(other ConflistSurvey) bool { return filepath.Dir(other.Path) == filepath.Dir(c.Path) }
	isFirst := e.Conflists[slices.IndexFunc(e.Conflists, isNeighbour)].Path == c.Path
	// Debian's podman brings its conflist, whether or not it is ever used.
	return (!isFirst || c.Name == "podman") && !slices.ContainsFunc(e.outsiders, c.holds)
}

func (c ConflistSurvey) holds(s sender) bool {
	if len(c.Subnets) == 0 {
		return c.Bridge != "" && c.Bridge == s.in
	}
	return slices.ContainsFunc(c.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(s.addr) })
}

func (e *exam) checkDataDirs() {
	var dirs []string
	for _, c := range e.Conflists {
		dirs = appendNew(dirs, c.DataDir)
	}
	if all, _, _ := (records.Store{Dir: config.DefaultDataDir}).All(); len(all) > 0 {
		dirs = appendNew(dirs, config.DefaultDataDir)
	}
	for _, dir := range dirs {
		if dir != "" && dir != e.Store().Dir {
			e.add(Warning, installCheck, fmt.Sprintf("records are kept in %s, and this report is of %s; a node's networks must share one dataDir, since they share their rules", dir, e.Store().Dir),
				"ip-masq doctor --data-dir "+words.Quote(dir))
		}
	}
}

func (e *exam) checkCopies() {
	var others []string
	for _, c := range e.Copies {
		if !c.Current {
			others = append(others, filepath.Join(c.Dir, conflist.EntryType))
		}
	}
	if others != nil {
		e.add(Warning, installCheck, "the runtime calls another version or build than this one: "+words.Summary(others)+". To replace it with this one, run", "ip-masq install --upgrade")
	}
}

// checkWrapper is for a node with no allocation to judge by.
func (e *exam) checkWrapper() {
	// A network goes by its latest ADD, which may be that of a cni/nomad job.
	isUsed := slices.ContainsFunc(e.Networks, NetworkSurvey.isWrapped) || slices.ContainsFunc(e.Live, func(r *records.Record) bool { return r.Wrapped })
	if e.wrapperDir() != "" && !isUsed && len(e.findOn(nomadName)) == 0 {
		e.add(Warning, installCheck, "the wrapper is installed, but no running allocation has come through it. "+e.cniPathAdvice(), e.restartNomad())
	}
}

// findOn returns the containers without rules behind the links whose names start so.
func (e *exam) findOn(link string) []sender {
	return slices.DeleteFunc(slices.Clone(e.outsiders), func(s sender) bool { return !strings.HasPrefix(s.in, link) })
}

func (e *exam) wrapperDir() string {
	if i := slices.IndexFunc(e.Copies, func(c install.Copy) bool { return c.Wraps }); i >= 0 {
		return e.Copies[i].Dir
	}
	return ""
}

func (e *exam) cniPathAdvice() string {
	return fmt.Sprintf("Put %s first in cni_path, in the client block of Nomad's configuration, and restart the agent", e.wrapperDir())
}

// restartNomad is all comments: only the operator knows where the configuration is.
func (e *exam) restartNomad() string {
	return fmt.Sprintf("# client { cni_path = %q }\n# systemctl restart nomad", e.wrapperDir()+":/opt/cni/bin")
}

// checkNetavark is silent on a node that only happens to have podman.
func (e *exam) checkNetavark() {
	meantForPodman := slices.ContainsFunc(e.Conflists, func(c ConflistSurvey) bool { return c.HasEntry && strings.Contains(c.Name+c.Bridge, "podman") })
	isWrapped := e.network(names.Podman.DefaultNetwork()) != nil
	if e.Netavark && !isWrapped && (len(e.Live) == 0 || meantForPodman || len(e.findOn("podman")) > 0) {
		e.add(Warning, installCheck, conflist.NetavarkNote+`. For podman 4, set network_backend = "cni"; for podman 5, run`, "ip-masq install --podman")
	}
}
