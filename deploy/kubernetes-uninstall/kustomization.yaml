# Puts every node back as it was. Once the pods are ready, delete the DaemonSet.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - target:
      kind: DaemonSet
      name: ip-masq
    # Add --force in the same way if no other plugin masquerades the running pods.
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --uninstall}
      - {op: test, path: /spec/template/spec/containers/1/name, value: kube}
      - {op: remove, path: /spec/template/spec/containers/1}
