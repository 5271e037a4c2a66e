package buildinfo

import (
	"runtime/debug"
	"testing"

	. "github.com/onsi/gomega"
)

func TestAPlainBuildNamesItsCommit(t *testing.T) {
	g := NewWithT(t)
	built := func(modified string) *debug.BuildInfo {
		return &debug.BuildInfo{Settings: []debug.BuildSetting{
			{Key: "vcs.revision", Value: "0123456789abcdef0123456789abcdef01234567"}, {Key: "vcs.modified", Value: modified},
		}}
	}
	g.Expect(ofCommit(built("false"))).To(Equal("0.0.0-dev+0123456789ab"))
	g.Expect(ofCommit(built("true"))).To(Equal("0.0.0-dev+0123456789ab.dirty"))
	g.Expect(ofCommit(&debug.BuildInfo{})).To(Equal("0.0.0-dev"))
}
