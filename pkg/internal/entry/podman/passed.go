package podman

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/tools/install"
)

// passedDir holds a note for each setup that went to netavark although it may have been meant for us.
const passedDir = "/run/ip-masq.passed"

type passed struct {
	// Namespace is the container's. The note counts while that exists.
	Namespace string `json:"namespace"`
	Reason    string `json:"reason"`
	// Unknown is set if the call's form was.
	Unknown bool `json:"unknown,omitempty"`
}

// notePassed leaves word for doctor if there is either reason. No container fails for want of it.
func notePassed(namespace string, unknown, ignored error) {
	note := passed{Namespace: namespace, Unknown: unknown != nil}
	switch {
	case unknown != nil:
		note.Reason = unknown.Error()
		fmt.Fprintf(os.Stderr, "ip-masq: this container gets no policy, since podman's call has an unknown form: %q\n", note.Reason)
	case ignored != nil:
		note.Reason = ignored.Error()
		fmt.Fprintln(os.Stderr, "ip-masq:", note.Reason)
	default:
		return
	}
	for path, old := range readNotes() {
		if !install.Exists(old.Namespace) {
			_ = os.Remove(path)
		}
	}
	const digits = 16
	data, _ := json.Marshal(note)
	_ = os.MkdirAll(passedDir, 0o700)
	_ = os.WriteFile(filepath.Join(passedDir, names.Hash([]byte(namespace), digits)), data, 0o600)
}

// readNotes returns them by their path.
func readNotes() map[string]passed {
	notes := map[string]passed{}
	paths, _ := filepath.Glob(passedDir + "/*")
	for _, path := range paths {
		var note passed
		if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &note) == nil {
			notes[path] = note
		}
	}
	return notes
}
