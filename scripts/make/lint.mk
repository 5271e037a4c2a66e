GOLANGCI_LINT_VERSION = v2.15.0
GOLANGCI_LINT = .cache/bin/golangci-lint-$(GOLANGCI_LINT_VERSION)

.PHONY: lint

lint: $(GOLANGCI_LINT)
	scripts/need-packages shellcheck:shellcheck
	CGO_ENABLED=0 $(GOLANGCI_LINT) run
	CGO_ENABLED=0 go vet -trimpath -tags e2e ./...
	grep -rlE '^#!(/usr)?/bin/(env )?(ba)?sh' --exclude='*.go' .ci scripts deploy integration | xargs shellcheck

$(GOLANGCI_LINT):
	@echo "Building golangci-lint $(GOLANGCI_LINT_VERSION) into .cache/bin."
	GOBIN=$(CURDIR)/.cache/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	mv .cache/bin/golangci-lint $@
