apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# There is no namespace here, since it would move the Leases' too.
resources:
  - rbac.yaml
  - leases.yaml
  - status.yaml
  - daemonset.yaml
images:
  # This is the name inside dist/ip-masq-image.tar. Once you have pushed the
  # image, set newName to its name in your registry.
  - name: localhost/ip-masq
    newName: localhost/ip-masq
