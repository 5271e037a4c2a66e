package conflist

import (
	"encoding/json"

	"ip-masq/pkg/internal/input/config"
)

// Call returns what a runtime that has these capability arguments would send to our entry.
func (l List) Call(capabilityArgs map[string]json.RawMessage) (config.Call, error) {
	entry := l.Entry()
	var input map[string]json.RawMessage
	err := json.Unmarshal([]byte(entry.value.Raw), &input)
	if err != nil {
		return config.Call{}, err
	}
	granted := map[string]json.RawMessage{}
	for name, wanted := range entry.setting("capabilities").ForEach {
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
