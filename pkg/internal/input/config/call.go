package config

import (
	"encoding/json"
	"log/slog"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/policy"
)

// ConflistOrigin is the file name of settings that came from the runtime. They
// have no line, because the runtime writes the entry afresh.
const ConflistOrigin = "conflist"

const keyValidAttachments = "cni.dev/valid-attachments"

// Call is what a runtime sends on standard input.
type Call struct {
	CNIVersion, Name string
	DataDir, LogFile string
	LogLevel         slog.Level
	// PrevResult is nil when it is absent or null.
	PrevResult json.RawMessage
	// Entry is a JSON object of our settings alone, the same for every container.
	Entry           []byte
	HasPortMappings bool
	// HasValidAttachments is set when the key is present, even as null.
	ValidAttachments    []ValidAttachment
	HasValidAttachments bool

	annotations, args gjson.Result
}

// ParseCall splits the runtime's input without judging the settings or the
// requests in it, so that a mistake in them never stops a DEL or a GC.
func ParseCall(stdin []byte) (Call, error) {
	call := Call{DataDir: DefaultDataDir, Entry: append(make([]byte, 0, len(stdin)), '{')}
	// gjson walks without reflection, which a process this short cannot afford,
	// but it does not validate.
	root := gjson.ParseBytes(stdin)
	if !root.IsObject() || !json.Valid(stdin) {
		return Call{}, undecodable("the network configuration is not a JSON object", "check the conflist with: ip-masq validate FILE")
	}
	for key, value := range root.ForEach {
		if err := call.take(key, value); err != nil {
			return Call{}, err
		}
	}
	call.Entry = append(call.Entry, '}')
	return call, nil
}

func (c *Call) take(key, value gjson.Result) error {
	switch strings.ToLower(strings.TrimSpace(key.Str)) {
	case "cniversion":
		c.CNIVersion = value.Str
	case "name":
		c.Name = value.Str
	case "prevresult":
		if value.Type != gjson.Null {
			c.PrevResult = json.RawMessage(value.Raw)
		}
	case "runtimeconfig":
		c.HasPortMappings = member(value, "portMappings").Get("0").Exists()
		c.annotations = member(value, annotationsCapability)
	case "args":
		c.args = member(value, "cni")
	case keyValidAttachments:
		return c.takeValidAttachments(value)
	case "datadir":
		if dir, err := parsePath(strings.TrimSpace(value.Str)); err == nil {
			c.DataDir = dir
		}
	case "logfile":
		c.LogFile, _ = parsePath(strings.TrimSpace(value.Str))
	case "loglevel":
		c.LogLevel, _ = parseLogLevel(strings.TrimSpace(value.Str))
	}
	if !belongsToCNI(key.Str) {
		if len(c.Entry) > 1 {
			c.Entry = append(c.Entry, ',')
		}
		c.Entry = append(append(append(c.Entry, key.Raw...), ':'), value.Raw...)
	}
	return nil
}

// takeValidAttachments is strict: GC removes whatever is not in the list.
func (c *Call) takeValidAttachments(value gjson.Result) error {
	c.HasValidAttachments = true
	err := json.Unmarshal([]byte(value.Raw), &c.ValidAttachments)
	if err != nil || slices.ContainsFunc(c.ValidAttachments, func(a ValidAttachment) bool { return a.ContainerID == "" }) {
		return undecodable("invalid "+keyValidAttachments+" "+quote(value.Raw), `use a list of {"containerID": ..., "ifname": ...}`)
	}
	return nil
}

// belongsToCNI reports whether the specification, not this plugin, defines key.
func belongsToCNI(key string) bool {
	switch key = strings.ToLower(key); key {
	case "cniversion", "name", "type", "capabilities", "prevresult", "runtimeconfig", "args", "ipam", "dns":
		return true
	}
	return strings.HasPrefix(key, "cni.dev/")
}

// member returns an object's value for a key in any letter case.
func member(object gjson.Result, name string) gjson.Result {
	for key, value := range object.ForEach {
		if strings.EqualFold(strings.TrimSpace(key.Str), name) {
			return value
		}
	}
	return gjson.Result{}
}

// ValidAttachment is an item of GC's list.
type ValidAttachment struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifname"`
}

func undecodable(message, remedy string) error {
	return &Error{Origin: policy.Origin{File: ConflistOrigin}, Message: message, Remedy: remedy, Kind: refusal.Undecodable}
}

// EntryPaths returns an entry's configPaths without reading the rest of it.
func EntryPaths(entry []byte) ([]string, error) {
	paths := member(gjson.ParseBytes(entry), keyConfigPaths)
	if !paths.Exists() {
		return []string{DefaultConfigPath}, nil
	}
	source, err := ParseEntry([]byte(`{"` + keyConfigPaths + `":` + paths.Raw + `}`))
	if err != nil {
		return nil, err
	}
	return source.ConfigPaths.Or([]string{DefaultConfigPath}), nil
}

// CNIVersions returns, oldest first, those whose results we can read.
func CNIVersions() []string { return []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} }
