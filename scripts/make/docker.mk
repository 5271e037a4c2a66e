DOCKERD = .cache/docker/usr/sbin/dockerd

.PHONY: bench-docker

e2e: $(DOCKERD)

$(DOCKERD):
	scripts/get-docker .cache/docker

# Docker needs a whole throwaway host, so its figure comes from the e2e harness.
bench: $(if $(BENCH_FLAGS),,bench-docker)

bench-docker: build plugins e2e-packages $(DOCKERD)
	CGO_ENABLED=0 go test -trimpath -tags e2e,bench -c -o bin/bench-docker.test ./integration/e2e
	$(E2E_SUDO) env PATH="$$PATH:/usr/sbin:/sbin" bin/bench-docker.test -ginkgo.label-filter=bench
