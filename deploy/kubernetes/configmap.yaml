# A start for your own policy: `kubectl create -f` it, and edit it from then on.
# kustomization.yaml leaves it out, so that no upgrade overwrites your edits.
#
# Each key is one policy file. A ConfigMap called ip-masq-agent in this
# namespace counts too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ip-masq
data:
  policy.yaml: |
    # Leaves all that is not named here to the network's own masquerader, if it has one.
    masquerade: auto
    # These destinations see the pod's own address, so they need a route back to it.
    # nonMasqueradeCIDRs: [10.240.0.0/16]
