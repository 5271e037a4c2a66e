package repair_test

import (
	"testing"

	"ip-masq/integration/fixture"
)

func TestSpecs(t *testing.T) { fixture.RunSuite(t, "repair") }
