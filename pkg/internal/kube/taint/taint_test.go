package taint

import (
	"testing"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
)

func TestOnlyOurTaintsAreRemovedTheLastFirst(t *testing.T) {
	g := NewWithT(t)
	taints := []v1.Taint{{Key: "ours", Effect: v1.TaintEffectNoSchedule}, {Key: "theirs"}, {Key: "ours", Effect: v1.TaintEffectNoExecute}}
	g.Expect(removal(taints, "absent")).To(BeNil())
	g.Expect(removal(taints, "ours")).To(MatchJSON(`[
		{"op": "test", "path": "/spec/taints/2/key", "value": "ours"}, {"op": "remove", "path": "/spec/taints/2"},
		{"op": "test", "path": "/spec/taints/0/key", "value": "ours"}, {"op": "remove", "path": "/spec/taints/0"}]`))
}
