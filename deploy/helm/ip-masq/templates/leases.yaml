{{- $namespace := include "ip-masq.leaseNamespace" . -}}
{{- if ne $namespace .Release.Namespace -}}
# The Leases of floating addresses are kept apart, so that the right to write them reaches no others.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  annotations:
    # Deleting it takes a while, during which an install or an upgrade would fail.
    helm.sh/resource-policy: keep
---
{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ip-masq-leases
  namespace: {{ quote $namespace }}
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
  namespace: {{ quote $namespace }}
  labels:
    app.kubernetes.io/name: ip-masq
{{- include "ip-masq.binding" (list . "Role" "ip-masq-leases") }}
