{{/* Names are fixed: a node has room for one installation, and the ConfigMap's name has a meaning. */}}
{{- define "ip-masq.metadata" -}}
name: ip-masq
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: ip-masq
{{- end }}

{{- define "ip-masq.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "ip-masq.securityContext" -}}
privileged: false
runAsUser: 0
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
{{- with .Values.seLinuxOptions }}
seLinuxOptions:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The policy as the text of a file, or nothing. */}}
{{- define "ip-masq.policy" -}}
{{- with .Values.config }}{{ kindIs "string" . | ternary . (toYaml .) | trimSuffix "\n" }}{{ "\n" }}{{ end }}
{{- end }}

{{/* Kubernetes expands $(NAME) in an argument, and reads $$ as $. */}}
{{- define "ip-masq.argument" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* "true" if one of a ConfigMap's values, as a policy file, has the key masquerade. */}}
{{- define "ip-masq.namesMasquerade" -}}
{{- $keys := list }}
{{- range . }}{{ range $key, $_ := fromYaml . }}{{ $keys = append $keys (lower $key) }}{{ end }}{{ end }}
{{- if has "masquerade" $keys }}true{{ end }}
{{- end }}

{{/* With --reuse-values, an upgrade from an earlier release has neither of these two values. */}}
{{- define "ip-masq.hasStatus" -}}
{{- if ne (toString .Values.nodeStatus) "false" }}true{{ end }}
{{- end }}

{{- define "ip-masq.leaseNamespace" -}}
{{ .Values.leaseNamespace | default "ip-masq-leases" }}
{{- end }}

{{/* The end of a binding. It takes the top, and a role's kind and name. */}}
{{- define "ip-masq.binding" }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: ip-masq
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}
