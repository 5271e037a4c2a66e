# A start for your own policy: `kubectl create -f` it, and edit it from then on.
# kustomization.yaml leaves it out, so that no upgrade overwrites your edits.
#
# Each key is one policy file. While a ConfigMap called ip-masq-agent exists in
# this namespace, it is used instead of this one.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ip-masq
data:
  policy.yaml: |
    # These destinations see the pod's own address, so they need a route back
    # to it. All others see the node's.
    nonMasqueradeCIDRs:
      - rfc1918
      - kubernetes-pods
      - kubernetes-nodes
