# Such as -rounds 20 -write=false, for a quick look.
BENCH_FLAGS ?=

.PHONY: bench

bench: build build-kube plugins released test-packages
	$(GO_BUILD) -o bin/ ./integration/bench ./integration/bench/noop ./integration/bench/peak
	$(TEST_SUDO) bin/bench $(BENCH_FLAGS)
