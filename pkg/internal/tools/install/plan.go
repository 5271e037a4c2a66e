package install

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/conflist"
)

// join is what Install has found out about a target before it changes anything.
type join struct {
	target
	// network has our entry.
	network network
	dataDir string
	binDirs []string
	// copied is set if the entry goes into a new copy of the target.
	copied bool
}

// plan returns the networks to join. With All it may return both some and an
// error, which is for networks that have our entry and cannot work.
func (in Installer) plan() ([]join, error) {
	files, broken := in.chooseToJoin()
	var joins []join
	var seen []conflist.File
	for _, file := range files {
		targets := in.targetsFor(file)
		for _, t := range targets {
			if slices.ContainsFunc(seen, t.Is) {
				continue
			}
			seen = append(seen, t.File)
			j, err := in.planJoin(t, targets)
			switch {
			case err == nil:
				joins = append(joins, j)
			case !in.All:
				return nil, err
			case t.Entry().Exists():
				broken = errors.Join(broken, err)
			default:
				in.skip(err)
			}
			// The list that a lone plugin's file becomes is no network of its own.
			if list, _ := conflist.Read(listPath(t.Path)); err == nil && isLoneFile(t.File) {
				seen = append(seen, list)
			}
		}
	}
	if len(joins) == 0 && broken == nil {
		return nil, errors.New("none of this node's networks can take ip-masq")
	}
	return joins, broken
}

func (in Installer) chooseToJoin() ([]conflist.File, error) {
	switch {
	case len(in.Conflists) > 0:
		return in.readAllNamed()
	case in.All && len(in.Layout.Paths()) > 0:
		return in.readEvery()
	}
	first, err := in.findFirst()
	if err != nil {
		return nil, err
	}
	return []conflist.File{first}, nil
}

func (in Installer) planJoin(t target, related []target) (join, error) {
	if err := t.Check(); err != nil {
		return join{}, err
	}
	if reason := t.Main().NoEffect(); reason != "" && in.All && !t.Entry().Exists() {
		return join{}, fmt.Errorf("%s: %s", t.Path, reason)
	}
	binDirs, err := in.findBinDirs(t.File)
	if err != nil {
		return join{}, err
	}
	edited, err := t.With(in.entryFor(t, related))
	if err != nil {
		return join{}, err
	}
	dataDir, err := in.dataDirOf(edited)
	if err != nil {
		return join{}, err
	}
	j := join{t, in.openNetwork(dataDir, edited), dataDir, binDirs, in.wantsCopy(t)}
	if j.copied {
		return j, nil
	}
	return j, checkRoomForList(t.File)
}

// entryFor returns the entry that the network has in another of its files, or else a new one.
func (in Installer) entryFor(t target, related []target) conflist.Plugin {
	var files []conflist.File
	for _, other := range related {
		files = append(files, other.File)
	}
	if inUse, ok := conflist.CopyOf(t.Path); ok {
		files = append(files, inUse)
	}
	if list, err := conflist.Read(listPath(t.Path)); err == nil && isLoneFile(t.File) {
		files = append(files, list)
	}
	for _, file := range files {
		if file.Name() == t.Name() && file.Entry().Exists() {
			return file.Entry()
		}
	}
	dataDir := cmp.Or(in.DataDir, config.DefaultDataDir)
	if in.PlainEntry {
		return conflist.PlainEntry(dataDir)
	}
	return t.AutoEntry(dataDir)
}

// followed returns the original, if the entry is in a copy.
func (j join) followed() string {
	switch {
	case j.copied:
		return j.Path
	case j.IsCopy():
		return j.OriginalPath()
	}
	return ""
}

// isPodmans goes by the names that podman gives to a network's file and bridge.
func (j join) isPodmans() bool {
	return strings.Contains(filepath.Base(j.Path)+j.Name()+j.Network().Bridge, "podman")
}
