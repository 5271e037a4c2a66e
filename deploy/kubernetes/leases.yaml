# Generated from deploy/helm/ip-masq by make manifests.
# The Leases of floating addresses are kept apart, so that the right to write them reaches no others.
apiVersion: v1
kind: Namespace
metadata:
  name: "ip-masq-leases"
  annotations:
    # Deleting it takes a while, during which an install or an upgrade would fail.
    helm.sh/resource-policy: keep
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ip-masq-leases
  namespace: "ip-masq-leases"
  labels:
    app.kubernetes.io/name: ip-masq
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ip-masq-leases
  namespace: "ip-masq-leases"
  labels:
    app.kubernetes.io/name: ip-masq
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ip-masq-leases
subjects:
  - kind: ServiceAccount
    name: ip-masq
    namespace: "kube-system"
