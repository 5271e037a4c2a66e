VERSION ?= 0.3.0
# Static, so that it runs on any node and in an image that holds nothing else.
GO_BUILD = CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X ip-masq/pkg/internal/base/buildinfo.Version=$(VERSION)'

.PHONY: build build-kube plugins clean

build:
	$(GO_BUILD) -o bin/ip-masq ./plugins/ip-masq

# The DaemonSet's second program. client-go takes minutes to compile, so build does not wait for it.
build-kube:
	$(GO_BUILD) -o bin/ip-masq-kube ./plugins/ip-masq-kube

# The reference plugins that the demo and the tests chain with. Nomad sends
# CHECK only to a bridge that reports its version.
plugins:
	CGO_ENABLED=0 go build -trimpath -o bin/plugins/ \
		-ldflags '-X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion=v1.10.0' tool

clean:
	rm -rf bin dist

include $(wildcard scripts/make/*.mk)
