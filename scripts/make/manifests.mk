.PHONY: manifests

# Run this after a change to the chart. `make e2e` fails until it has been.
manifests: $(HELM)
	HELM=$(HELM) scripts/generate-manifests deploy/kubernetes
