// Package facts keeps what has been found out about a node, and outlasts a reboot.
package facts

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
)

const version = 1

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

type file struct {
	Version  int       `json:"version"`
	Networks []Network `json:"networks"`
}

// Store is a dataDir. Methods that write need the node lock.
type Store struct{ Dir string }

// Path is the file, which changes only with its content.
func (s Store) Path() string { return filepath.Join(s.Dir, "served.json") }

// read takes a file that is damaged for none: all of it can be asked again.
func (s Store) read() (f file) {
	if data, err := os.ReadFile(s.Path()); err != nil || json.Unmarshal(data, &f) != nil {
		return file{}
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
	case old.Version > version:
		return fmt.Errorf("%s was written by a newer ip-masq and is left alone; install that version again, or delete the file", s.Path())
	case len(networks) == 0:
		if err := os.Remove(s.Path()); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	data, err := json.Marshal(file{version, networks})
	if err != nil {
		return err
	}
	// Synced, since it decides the first containers of the next boot.
	return renameio.WriteFile(s.Path(), append(data, '\n'), 0o600, renameio.WithTempDir(s.Dir))
}
