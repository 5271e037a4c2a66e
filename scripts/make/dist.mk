DIST_ARCHES ?= amd64 arm64 arm
DIST_DIR ?= dist
NFPM_VERSION = v2.48.0
GOVULNCHECK_VERSION = v1.10.0
NFPM = .cache/tools/nfpm-$(NFPM_VERSION)/nfpm
GOVULNCHECK = .cache/tools/govulncheck-$(GOVULNCHECK_VERSION)/govulncheck

.PHONY: dist dist-native check-dist check-links check-vulnerabilities

dist: $(NFPM)
	scripts/need-packages jq:jq
	rm -rf $(DIST_DIR)
	set -e; for arch in $(DIST_ARCHES); do for program in ip-masq ip-masq-kube; do \
		GOOS=linux GOARCH=$$arch GOARM=7 $(GO_BUILD) -buildvcs=false -o $(DIST_DIR)/$$program-linux-$$arch ./plugins/$$program; \
	done; done
	VERSION=$(VERSION) NFPM=$(NFPM) scripts/package $(DIST_DIR) $(DIST_ARCHES)

# The end-to-end specs install the real package and image.
e2e: dist-native
dist-native:
	scripts/need-packages rpm:rpm systemctl:systemd
	$(MAKE) dist DIST_DIR=bin/dist DIST_ARCHES=$$(go env GOARCH)

# Builds again with an empty build cache and another umask and time zone.
check-dist: dist
	rm -rf bin/dist-again bin/dist-cache
	umask 077; TZ=Asia/Tokyo GOCACHE=$(CURDIR)/bin/dist-cache $(MAKE) dist DIST_DIR=bin/dist-again
	diff $(DIST_DIR)/SHA256SUMS bin/dist-again/SHA256SUMS
	rm -rf bin/dist-again bin/dist-cache
	@echo "Both builds gave the same bytes."

check-links:
	CGO_ENABLED=0 go run -trimpath ./scripts/checklinks $$(git ls-files '*.md')

check-vulnerabilities: $(GOVULNCHECK)
	scripts/check-vulnerabilities $(GOVULNCHECK)

# Installed by version, so that their dependencies stay out of go.mod.
$(NFPM):
	CGO_ENABLED=0 GOBIN=$(abspath $(@D)) go install -trimpath github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(GOVULNCHECK):
	CGO_ENABLED=0 GOBIN=$(abspath $(@D)) go install -trimpath golang.org/x/vuln/cmd/govulncheck@$(GOVULNCHECK_VERSION)
