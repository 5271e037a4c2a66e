# Ginkgo flags for the integration suite, such as --focus=GC or --label-filter=nftables.
TEST_FLAGS ?=
# Specs spend much of their time waiting for the kernel, so more run than there are cores.
TEST_PROCS ?= $(shell echo $$((3 * $$(nproc) > 16 ? 16 : 3 * $$(nproc))))
# The folders of integration/specs to run, such as "gateways repair".
SUITES ?= $(notdir $(wildcard integration/specs/*))
SOAK_FLAGS ?=

# Everything is built first and as the user, so sudo needs no Go on its PATH.
TEST_GO = CGO_ENABLED=0 go
TEST_SUDO = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI,IP_MASQ_LAB_SHIM)

.PHONY: demo test test-unit test-integration test-packages suites released soak soak-short

demo: build plugins
	$(TEST_GO) build -trimpath -o bin/demo ./integration/demo
	@if [ "$$(id -u)" = 0 ]; then \
		bin/demo; \
	elif unshare --user --map-root-user --net --mount true 2>/dev/null; then \
		unshare --user --map-root-user bin/demo; \
	else \
		echo "User namespaces are not allowed here, so the demo runs as root."; \
		$(TEST_SUDO) bin/demo; \
	fi

test: test-unit test-integration

test-unit: test-packages
	$(TEST_GO) test -trimpath $$(go list ./... | grep -v ^ip-masq/integration/specs/)

test-integration: build plugins released test-packages suites
	$(TEST_SUDO) .cache/bin/ginkgo --procs=$(TEST_PROCS) --randomize-all --silence-skips --timeout=30m \
		$(if $(TEST_FLAGS),,--fail-on-empty) $(TEST_FLAGS) $(SUITES:%=bin/specs/%.test)

suites: build-kube
	$(TEST_GO) build -trimpath -o .cache/bin/ginkgo github.com/onsi/ginkgo/v2/ginkgo
	$(TEST_GO) build -trimpath -o bin/ ./pkg/internal/testtools/feed
	$(TEST_GO) test -trimpath -c -o bin/specs/ $(SUITES:%=./integration/specs/%)

# The binaries that the upgrade specs start from.
released:
	set -e; for commit in $$(cut -d' ' -f2 integration/releases); do scripts/build-released $$commit; done

test-packages:
	scripts/need-packages ip:iproute2 iptables:iptables nft:nftables conntrack:conntrack flock:util-linux slirp4netns:slirp4netns dnsmasq:dnsmasq-base

soak: build plugins test-packages
	$(TEST_GO) build -trimpath -o bin/soak ./integration/soak
	$(TEST_SUDO) bin/soak $(SOAK_FLAGS)

soak-short: SOAK_FLAGS = -operations 400 -kills 40
soak-short: soak
	$(TEST_SUDO) bin/soak $(SOAK_FLAGS) -gateways -workers 2 -upsets 15
