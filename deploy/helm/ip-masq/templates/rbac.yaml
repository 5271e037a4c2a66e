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
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ip-masq
subjects:
  - kind: ServiceAccount
    name: ip-masq
    namespace: {{ .Release.Namespace | quote }}
