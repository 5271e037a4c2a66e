// Package nodestatus is what the agent tells ip-masq-kube, through a folder
// that lasts as long as their pod. Both are of one image, so the file has no version.
package nodestatus

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"ip-masq/pkg/internal/base/atomicfile"
)

const fileName = "status.json"

// Status is how a node stands.
type Status struct {
	// InForce is set while a new container would get the policy.
	InForce  bool      `json:"inForce"`
	Troubles []Trouble `json:"troubles"`
	// ConfigMaps holds, by name, the Digest of each that Row speaks of.
	ConfigMaps map[string]string `json:"configMaps"`
	Row        Row               `json:"row"`
}

// Reason is a kind of trouble, and its Event's reason.
type Reason string

// The reasons.
const (
	BadPolicy           Reason = "BadPolicy"
	DoctorFault         Reason = "DoctorFault"
	ConfigMapIgnored    Reason = "ConfigMapIgnored"
	ConflistRewritten   Reason = "ConflistRewritten"
	ConnectionsAffected Reason = "ConnectionsAffected"
	IneffectivePolicy   Reason = "IneffectivePolicy"
	MasqueradeUnset     Reason = "MasqueradeUnset"
	NoGatewayNodes      Reason = "NoGatewayNodes"
	TooManyGatewayNodes Reason = "TooManyGatewayNodes"
)

// Trouble does not change while it lasts. One that comes back has another Since.
type Trouble struct {
	Reason Reason `json:"reason"`
	// Check is set for a fault, and names doctor's.
	Check   string    `json:"check,omitempty"`
	Message string    `json:"message"`
	Since   time.Time `json:"since"`
}

// Line returns the message as one short line, since it may quote a tenant's text.
func (t Trouble) Line() string {
	const maxMessage = 1024
	message := strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, t.Message)
	if len(message) > maxMessage {
		return strings.ToValidUTF8(message[:maxMessage-len("...")], "") + "..."
	}
	return message
}

// Write replaces the status in one step.
func Write(folder *os.Root, s Status) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	opened, err := folder.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.WriteIn(opened, fileName, data), opened.Close())
}

// Read returns the zero Status until the agent has written one.
func Read(dir string) (s Status, err error) {
	data, err := os.ReadFile(filepath.Join(dir, fileName))
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	}
	if err != nil {
		return s, err
	}
	err = json.Unmarshal(data, &s)
	return s, err
}
