package cli

import (
	"fmt"
	"log/slog"
	"path/filepath"

	"github.com/spf13/cobra"

	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/install"
)

// engine is a container engine that has no CNI.
type engine interface {
	install.Engine
	// Examine says whether the engine uses us, and is silent on a node that lacks it.
	Examine(*inventory.Snapshot) []doctor.Finding
}

var knownEngines []engine

// registerEngine gives an engine its flag of install and uninstall, and its part in doctor. Call it from init.
func registerEngine(e engine) { knownEngines = append(knownEngines, e) }

// addEngineFlags adds a flag for each engine, which excludes the other ways to say what is meant.
func addEngineFlags(cmd *cobra.Command, others ...string) {
	for _, e := range knownEngines {
		flag := string(e.Name())
		cmd.Flags().Bool(flag, false, fmt.Sprintf("all of %s's bridge networks, those made later too", e.Name()))
		for _, other := range others {
			cmd.MarkFlagsMutuallyExclusive(flag, other)
		}
		others = append(others, flag)
	}
}

// chosenEngine is nil if no flag names one.
func chosenEngine(cmd *cobra.Command) (engine, error) {
	for _, e := range knownEngines {
		if chosen, _ := cmd.Flags().GetBool(string(e.Name())); !chosen {
			continue
		}
		if cmd.Flag(dataDirFlag).Changed {
			return nil, usageErrorf("%s has no conflist that could name a dataDir, so --%[1]s takes no --data-dir", e.Name())
		}
		return e, nil
	}
	return nil, nil
}

func examineEngines(dataDir string, log *slog.Logger) (findings []doctor.Finding, err error) {
	if filepath.Clean(dataDir) != config.DefaultDataDir {
		return nil, nil
	}
	node, err := inventory.Read(dataDir, log)
	if err != nil {
		return nil, err
	}
	for _, e := range knownEngines {
		findings = append(findings, e.Examine(node)...)
	}
	return findings, nil
}
