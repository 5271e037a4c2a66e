package records

import (
	"errors"
	"os"
	"strings"
	"testing"

	"ip-masq/pkg/internal/base/atomicfile"
	"ip-masq/pkg/internal/base/names"
)

var web = names.Attachment{Network: "pods", ContainerID: "web", IfName: "eth0"}

// Every field of format 1. Each later release must open this whole.
const formatOne = `{"version":1,"network":"pods","containerID":"web","ifName":"eth0","bootID":"b","added":"2026-12-25T12:00:00Z","dead":true,` +
	`"addresses":["10.244.1.2/24","fd00::2/64"],"routes":["10.244.0.0/16"],"lost":["fd00::2"],"hostLink":{"name":"veth1","index":7},` +
	`"backend":"iptables-legacy","ipv4Lacks":{"comments":true,"netmap":true,"randomFully":true},"ipv6Lacks":{"comments":true},` +
	`"revision":"r","entry":{"sweep":false},"container":{"args":{"K8S_POD_NAME":"web"},"request":{"nonMasqueradeCIDRs":["10.0.0.0/8"],` +
	`"masqueradeCIDRs":["10.1.0.0/16"],"snatTo":["192.0.2.9"]}},"wrapped":true,"adopted":true,"logFile":"/var/log/x","logLevel":"DEBUG"}` + "\n"

func storeWith(t *testing.T, record string) Store {
	s := Store{Dir: t.TempDir()}
	if err := atomicfile.Write(s.Path(web.Key()), []byte(record)); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestFormatOneOpensWhole(t *testing.T) {
	s := storeWith(t, formatOne)
	r, err := s.Load(web.Key())
	if err == nil {
		err = s.Update(r)
	}
	if again, _ := os.ReadFile(s.Path(web.Key())); err != nil || string(again) != formatOne {
		t.Errorf("got %s, %v", again, err)
	}
	if files, _ := os.ReadDir(s.recordDir()); len(files) != 1 {
		t.Errorf("left %v", files)
	}

	if err := os.WriteFile(s.mappingPath(), []byte(`{"version":1,"chains":{"X":{"network":"pods","containerID":"web","ifName":"eth0"}}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if m, err := s.Mapping(); err != nil || m["X"] != web {
		t.Errorf("got %v, %v", m, err)
	}
}

func TestNewerIsToldFromDamaged(t *testing.T) {
	for record, want := range map[string]error{
		"": ErrCorrupt, "null": ErrCorrupt, formatOne[:100]: ErrCorrupt, `{"version":1}`: ErrCorrupt,
		strings.Replace(formatOne, `"web"`, `"db"`, 1):            ErrCorrupt,
		strings.Replace(formatOne, `"10.244.1.2/24"`, `""`, 1):    ErrCorrupt,
		`{"version":2,"addresses":{"kept":"in some other form"}}`: ErrNewer,
	} {
		if _, err := storeWith(t, record).Load(web.Key()); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", record, err, want)
		}
	}
}

func TestStateLastsOneBoot(t *testing.T) {
	s := Store{Dir: t.TempDir()}
	state := s.State("first")
	state.Network("a long name, so that the next state is the shorter")
	for _, repairs := range []uint64{1, 2} {
		state.DriftRepairs = repairs
		if err := s.SaveState(state); err != nil {
			t.Fatal(err)
		}
		state.Networks = nil
	}
	if same, next := s.State("first"), s.State("second"); same.DriftRepairs != 2 || next.DriftRepairs != 0 {
		t.Errorf("got %+v, then %+v", same, next)
	}
}
