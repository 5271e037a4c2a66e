package nerdctl

import (
	"strings"
	"testing"
	"testing/fstest"
)

func TestIdentity(t *testing.T) {
	named, other := strings.Repeat("a1", 32), strings.Repeat("b2", 32)
	root := fstest.MapFS{
		"00000000/etchosts/my-team/" + other + "/meta.json": {Data: []byte(`{"ID": "cut sh`)},
		"1935db59/etchosts/my-team/" + named + "/meta.json": {Data: []byte(`{"ID": "` + named + `", "Hostname": "h", "Name": "web"}`)},
	}
	for _, c := range []struct{ id, hostname, want string }{
		{"my-team-" + named, "h", "my-team/web"},
		{"my-team-" + named, "", "my-team/web"},
		{"default-" + named, named[:12], ""},
		{"my-team-" + other, "db", "my-team/db"},
		{"my-team-" + other, other[:12], ""},
		{named, "", ""},
	} {
		if got := identity(root, c.id, c.hostname).Qualified(); got != c.want {
			t.Errorf("%s with hostname %q: got %q, want %q", c.id, c.hostname, got, c.want)
		}
	}
}
