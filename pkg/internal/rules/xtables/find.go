package xtables

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"ip-masq/pkg/internal/rules/backend"
	"ip-masq/pkg/internal/rules/plan"
)

// SearchPath returns PATH and then the folders that a runtime's PATH may lack.
func SearchPath() []string {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin", "/bin")
	return slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
}

// LookPath returns the first executable of that name, or "".
func LookPath(name string) string {
	for _, dir := range SearchPath() {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return path
		}
	}
	return ""
}

// Command returns iptables or ip6tables.
func Command(f plan.Family) string {
	if f == plan.IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// Find returns the program for a variant, or with "" the node's own.
func Find(known *backend.Probes, variant backend.Name, f plan.Family) (backend.Program, error) {
	candidates := []string{Command(f)}
	if variant != "" {
		candidates = append(candidates, Command(f)+strings.TrimPrefix(string(variant), "iptables"))
	}
	failure := fmt.Errorf(`%w: %s is neither on PATH nor in /usr/sbin or /sbin; install it, or set "backend": "nftables"`,
		backend.ErrNoProgram, candidates[len(candidates)-1])
	for _, name := range candidates {
		path := LookPath(name)
		if path == "" {
			continue
		}
		program, err := programAt(known, path, f)
		if err != nil {
			failure = fmt.Errorf("%w: %w", backend.ErrNoProgram, err)
		} else if variant == "" || program.Backend == variant {
			return program, nil
		}
	}
	return backend.Program{}, failure
}

// Remember replaces what was known of a program.
func Remember(known *backend.Probes, p backend.Program) {
	known.Programs = append(slices.DeleteFunc(known.Programs, func(old backend.Program) bool { return old.Path == p.Path }), p)
}

func isSince162(p backend.Program) bool {
	version, _ := versionIn("v" + p.Version)
	return slices.Compare(version, []int{1, 6, 2}) >= 0
}

// KnowsRandomFully reports whether MASQUERADE has the flag --random-fully.
func (t *Tool) KnowsRandomFully() bool { return isSince162(t.Program) }

func programAt(known *backend.Probes, path string, f plan.Family) (backend.Program, error) {
	info, err := os.Stat(path)
	if err != nil {
		return backend.Program{}, err
	}
	// Stat follows links, so this changes when update-alternatives switches.
	identity := fmt.Sprintf("%d-%d", info.Size(), info.ModTime().UnixNano())
	if i := slices.IndexFunc(known.Programs, func(p backend.Program) bool { return p.Path == path && p.Identity == identity }); i >= 0 {
		return known.Programs[i], nil
	}
	banner, err := run(queryLimit, nil, nil, path, "--version")
	if err != nil {
		return backend.Program{}, err
	}
	version, ok := versionIn(banner)
	if !ok {
		return backend.Program{}, fmt.Errorf("%s --version printed %q, which holds no version", path, banner)
	}
	p := backend.Program{
		Path: path, Identity: identity, Family: f, Backend: backend.IPTablesLegacy,
		Version: fmt.Sprintf("%d.%d.%d", version[0], version[1], version[2]),
	}
	p.RestoreLocks = isSince162(p)
	if strings.Contains(banner, "nf_tables") {
		p.Backend = backend.IPTablesNFT
	}
	if p.Version == "1.4.21" {
		// RHEL 7's has restore's lock backported, together with --version. The
		// original ignores the flag and reads stdin, which is empty here.
		banner, _ := run(queryLimit, nil, nil, path+"-restore", "--version")
		_, p.RestoreLocks = versionIn(banner)
	}
	Remember(known, p)
	return p, nil
}

func versionIn(banner string) ([]int, bool) {
	version := make([]int, 3)
	_, err := fmt.Sscanf(regexp.MustCompile(`v\d+\.\d+\.\d+`).FindString(banner), "v%d.%d.%d", &version[0], &version[1], &version[2])
	return version, err == nil
}
