package shim

import (
	"slices"
	"testing"
)

func TestOnlyCommentMatchesAreDropped(t *testing.T) {
	got := withoutComments([]string{"-A", "comment", "-m", "comment", "--comment", "-m", "-m", "multiport", "-j", "X", "-m"})
	if want := []string{"-A", "comment", "-m", "multiport", "-j", "X", "-m"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
