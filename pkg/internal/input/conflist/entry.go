package conflist

import (
	"encoding/json"

	"github.com/tidwall/gjson"

	"ip-masq/pkg/internal/input/config"
)

// PlainEntry returns an entry that leaves the policy at its defaults.
func PlainEntry(dataDir string) Plugin { return newEntry(dataDir, "") }

// AutoEntry returns the entry for a list whose network works already, so that
// joining it changes no source.
func (l List) AutoEntry(dataDir string) Plugin {
	settings := `, "masquerade": "auto"`
	if l.Main().HasIPMasq() {
		settings += `, "masqLinkLocal": true`
	}
	return newEntry(dataDir, settings)
}

func newEntry(dataDir, settings string) Plugin {
	if dataDir != config.DefaultDataDir {
		settings += `, "dataDir": ` + string(gjson.AppendJSONString(nil, dataDir))
	}
	text := `{"type": "ip-masq", "capabilities": {"portMappings": true, "io.kubernetes.cri.pod-annotations": true}` + settings + "}"
	return Plugin{text: text, value: gjson.Parse(text)}
}

// Call returns what a runtime that has these capability arguments would send to our entry.
func (l List) Call(capabilityArgs map[string]json.RawMessage) (config.Call, error) {
	return CallOf(l.RawEntry(), capabilityArgs)
}

// RawEntry returns our entry as it is written.
func (l List) RawEntry() json.RawMessage { return json.RawMessage(l.Entry().value.Raw) }

// CallOf is Call for what RawEntry returned.
func CallOf(entry json.RawMessage, capabilityArgs map[string]json.RawMessage) (config.Call, error) {
	var input map[string]json.RawMessage
	err := json.Unmarshal(entry, &input)
	if err != nil {
		return config.Call{}, err
	}
	granted := map[string]json.RawMessage{}
	for name, wanted := range setting(gjson.ParseBytes(entry), "capabilities").ForEach {
		if value, given := capabilityArgs[name.Str]; given && wanted.Bool() {
			granted[name.Str] = value
		}
	}
	input["runtimeConfig"], err = json.Marshal(granted)
	if err != nil {
		return config.Call{}, err
	}
	stdin, err := json.Marshal(input)
	if err != nil {
		return config.Call{}, err
	}
	return config.ParseCall(stdin)
}
