# podman 5 has a folder of its own, so that the other specs go on finding Debian's podman 4.
PODMAN5 = .cache/podman5/bin/podman

e2e bench: $(PODMAN5)

$(PODMAN5):
	@command -v micromamba >/dev/null || { echo "podman 5 comes from conda-forge: put micromamba on PATH and try again." >&2; exit 1; }
	mkdir -p .cache
	micromamba create --quiet --yes --prefix "$$(realpath .cache)/podman5" --override-channels --channel conda-forge \
		podman=5.8.2 netavark=1.17.2 aardvark-dns
