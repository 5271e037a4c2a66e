package facts

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"ip-masq/pkg/internal/base/atomicfile"
)

const servedVersion = 1

// Network is what is known of a network's other masquerader.
type Network struct {
	Name string `json:"name"`
	// Main is the type of its main plugin, or "" if no conflist was found.
	Main   string `json:"mainPlugin,omitempty"`
	Answer Answer `json:"answer,omitempty"`
	// Trouble says why there has never been an answer, although there was a container.
	Trouble string `json:"trouble,omitempty"`
}

// Answer is what became of the last packet that got through. It is "" until one has.
type Answer string

// The answers.
const (
	Masqueraded Answer = "masqueraded"
	Untouched   Answer = "untouched"
)

type servedFile struct {
	Version  int       `json:"version"`
	Networks []Network `json:"networks"`
}

// servedPath is the file of the networks, which changes only with its content.
func (s Store) servedPath() string { return filepath.Join(s.Dir, "served.json") }

// read takes a file that is damaged for none: all of it can be asked again.
func (s Store) read() (f servedFile) {
	if data, err := os.ReadFile(s.servedPath()); err != nil || json.Unmarshal(data, &f) != nil {
		return servedFile{}
	}
	return f
}

// Network returns what is known, which may be just the name.
func (s Store) Network(name string) Network {
	for _, n := range s.read().Networks {
		if n.Name == name {
			return n
		}
	}
	return Network{Name: name}
}

// Put stores a network's facts.
func (s Store) Put(n Network) error {
	return s.edit(func(all []Network) []Network {
		if i := slices.IndexFunc(all, func(other Network) bool { return other.Name == n.Name }); i >= 0 {
			return slices.Replace(all, i, i+1, n)
		}
		return append(all, n)
	})
}

// Keep forgets all networks but those named.
func (s Store) Keep(names []string) error {
	return s.edit(func(all []Network) []Network {
		return slices.DeleteFunc(all, func(n Network) bool { return !slices.Contains(names, n.Name) })
	})
}

func (s Store) edit(change func([]Network) []Network) error {
	old := s.read()
	networks := change(slices.Clone(old.Networks))
	switch {
	case slices.Equal(networks, old.Networks):
		return nil
	case old.Version > servedVersion:
		return fmt.Errorf("%s was written by a newer ip-masq and is left alone; install that version again, or delete the file", s.servedPath())
	case len(networks) == 0:
		if err := os.Remove(s.servedPath()); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	data, err := json.Marshal(servedFile{servedVersion, networks})
	if err != nil {
		return err
	}
	// Synced, since it decides the first containers of the next boot.
	return atomicfile.WriteSynced(s.servedPath(), append(data, '\n'))
}
