#!/bin/sh
# Usage: sh -c "THIS FILE, then the manual's commands" sh CHECKOUT GOROOT KUBECONFIG
# Stands in for what a throwaway host lacks: sudo, systemd and a registry.
original=$1
export PATH="$PATH:$2/bin" GOCACHE="$HOME/go-build" GOMODCACHE="$HOME/go-modules" GOPROXY=off
export KUBECONFIG="$3" REGISTRY=localhost:5000
cd "$HOME/checkout" || exit

sudo() { "$@"; }

# CI runs `make test` by itself, and `make e2e` has built the release for this architecture.
make() {
	case $1 in
	test) command make --dry-run "$@" >/dev/null ;;
	dist) command make --dry-run "$@" >/dev/null && cp -r "$original/bin/dist" dist ;;
	*) command make "$@" ;;
	esac
}

systemctl() {
	[ "$1 $2" = "enable --now" ] || return
	command systemctl --root=/ enable "$3"
	service=$(sed -n 's/^ExecStart=//p' "/etc/systemd/system/multi-user.target.wants/$3.service")
	setsid sh -c "$service" </dev/null >/run/service.log 2>&1 &
}

# The image goes straight to the node, under the name that it was to have in the registry.
skopeo() {
	[ "$1 $2" = "copy --all" ] || return
	ctr --namespace=k8s.io images import "${3#oci-archive:}"
	ctr --namespace=k8s.io images tag "$(ctr --namespace=k8s.io images list --quiet | grep -m1 '/ip-masq:')" "${4#docker://}"
}
