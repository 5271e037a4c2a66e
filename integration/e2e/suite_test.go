//go:build e2e

// Package e2e_test runs ip-masq under real runtimes and kernels. `make e2e`
// installs them; `make e2e E2E_LABELS=podman` picks some.
package e2e_test

import (
	"testing"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/format"
)

func TestE2E(t *testing.T) {
	RegisterFailHandler(Fail)
	SetDefaultEventuallyTimeout(time.Minute)
	SetDefaultEventuallyPollingInterval(200 * time.Millisecond)
	// An error's text says it all; its fields would bury that.
	format.RegisterCustomFormatter(func(value any) (string, bool) {
		_, isError := value.(error)
		return "", isError
	})
	RunSpecs(t, "End to end")
}
