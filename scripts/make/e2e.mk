# A Ginkgo label filter, such as 'podman || nomad'. Empty runs every spec.
E2E_LABELS ?=
# More flags for Ginkgo, such as --focus=reboot.
E2E_FLAGS ?=
# Nomad and Kubernetes mostly wait for their own timers, so specs run side by side.
E2E_PROCS ?= 3
E2E_SUDO = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI,IP_MASQ_E2E_MULTUS)
CONDA_PROGRAMS = nomad=1.11.3 kubernetes-node=1.34.3 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd
HELM = .cache/conda/bin/helm
RELEASED_KUBERNETES = $(patsubst %,.cache/released/%/deploy,$(shell cut -d' ' -f2 integration/releases))

.PHONY: e2e e2e-packages e2e-run

e2e: build plugins released $(RELEASED_KUBERNETES) e2e-packages .cache/conda/bin/nomad $(HELM) .cache/kernel/vmlinuz
	$(MAKE) e2e-run

# The specs alone, with what is already built and installed.
e2e-run: suites
	$(GO_BUILD) -o bin/old-iptables ./integration/e2e/oldiptables/shim
	$(GO_BUILD) -o bin/old-kernel ./integration/lab/oldkernel/launcher
	$(GO_BUILD) -o bin/metaplugin ./integration/e2e/metaplugin
	CGO_ENABLED=0 go test -trimpath -tags e2e -c -o bin/e2e.test ./integration/e2e
	$(E2E_SUDO) env PATH="$$PATH:/usr/sbin:/sbin" GOCACHE="$$(go env GOCACHE)" GOMODCACHE="$$(go env GOMODCACHE)" \
		.cache/bin/ginkgo --procs=$(E2E_PROCS) --timeout=45m -v --silence-skips \
		--fail-on-empty --label-filter='$(E2E_LABELS)' $(E2E_FLAGS) bin/e2e.test

e2e-packages:
	scripts/need-packages ip:iproute2 iptables:iptables nft:nftables conntrack:conntrack socat:socat \
		busybox:busybox-static catatonit:catatonit containerd:containerd runc:runc podman:podman conmon:conmon \
		slirp4netns:slirp4netns newuidmap:uidmap qemu-system-x86_64:qemu-system-x86 cpio:cpio depmod:kmod \
		promtool:prometheus ipvsadm:ipvsadm dnsmasq:dnsmasq-base

.cache/conda/bin/nomad:
	@command -v micromamba >/dev/null || { \
		echo "make e2e gets Nomad and Kubernetes from conda-forge: put micromamba on PATH and try again." >&2; \
		echo "make test does not need it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/conda --override-channels --channel conda-forge $(CONDA_PROGRAMS)

$(HELM): | .cache/conda/bin/nomad
	micromamba install --quiet --yes --prefix $(CURDIR)/.cache/conda --override-channels --channel conda-forge kubernetes-helm=4.2.0

$(RELEASED_KUBERNETES): | released
	scripts/build-released-image $(notdir $(@D)) $@

.cache/kernel/vmlinuz: | e2e-packages
	scripts/get-guest-kernel .cache/kernel
