apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "ip-masq.metadata" . | nindent 2 }}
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
  {{- if include "ip-masq.hasStatus" . }}
  - apiGroups: [ip-masq.internal]
    resources: [ipmasqnodes]
    verbs: [list, watch, create, patch]
  {{- end }}
  {{- if .Values.startupTaint.enabled }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ip-masq
  labels:
    app.kubernetes.io/name: ip-masq
{{- include "ip-masq.binding" (list . "ClusterRole" "ip-masq") }}
{{- if include "ip-masq.hasStatus" . }}
---
# To tell whether a node has the current policy.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ip-masq.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ip-masq, ip-masq-agent]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "ip-masq.metadata" . | nindent 2 }}
{{- include "ip-masq.binding" (list . "Role" "ip-masq") }}
{{- end }}
