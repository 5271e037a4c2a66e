# A Ginkgo label filter, such as 'podman || nomad'. Empty runs every spec.
E2E_LABELS ?=
E2E_FLAGS ?=
E2E_SUDO = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI)
CONDA_PROGRAMS = nomad=1.11.3 kubernetes-node=1.34.3 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd

.PHONY: e2e e2e-packages e2e-run

e2e: build plugins e2e-packages .cache/conda/bin/nomad
	$(MAKE) e2e-run

# The specs alone, with what is already built and installed.
e2e-run:
	CGO_ENABLED=0 go test -trimpath -tags e2e -c -o bin/e2e.test ./integration/e2e
	cd integration/e2e && $(E2E_SUDO) env PATH="$$PATH:/usr/sbin:/sbin" ../../bin/e2e.test -test.timeout 30m \
		-ginkgo.v -ginkgo.silence-skips -ginkgo.fail-on-empty -ginkgo.label-filter '$(E2E_LABELS)' $(E2E_FLAGS)

e2e-packages:
	scripts/need-packages ip:iproute2 iptables:iptables nft:nftables conntrack:conntrack socat:socat \
		busybox:busybox-static catatonit:catatonit containerd:containerd runc:runc podman:podman conmon:conmon \
		qemu-system-x86_64:qemu-system-x86 cpio:cpio depmod:kmod

.cache/conda/bin/nomad:
	@command -v micromamba >/dev/null || { \
		echo "make e2e gets Nomad and Kubernetes from conda-forge: put micromamba on PATH and try again." >&2; \
		echo "make test does not need it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/conda --override-channels --channel conda-forge $(CONDA_PROGRAMS)
