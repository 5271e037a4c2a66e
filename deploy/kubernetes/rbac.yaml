# Generated from deploy/helm/ip-masq by make manifests.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ip-masq
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ip-masq
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ip-masq
  labels:
    app.kubernetes.io/name: ip-masq
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [ip-masq.internal]
    resources: [ipmasqnodes]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ip-masq
  labels:
    app.kubernetes.io/name: ip-masq
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ip-masq
subjects:
  - kind: ServiceAccount
    name: ip-masq
    namespace: "kube-system"
---
# To tell whether a node has the current policy.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ip-masq
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ip-masq
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ip-masq, ip-masq-agent]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ip-masq
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ip-masq
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ip-masq
subjects:
  - kind: ServiceAccount
    name: ip-masq
    namespace: "kube-system"
