{{- /*
The ConfigMap is a hook, and so no part of the release: Helm would otherwise
undo an operator's edit at each upgrade and rollback. Its annotation is the
digest of what the chart last wrote, which tells whether the value has changed
since, and whether the ConfigMap has.
*/}}
{{- $policy := include "ip-masq.policy" . }}
{{- $digest := dict "policy.yaml" $policy | toJson | sha256sum }}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace "ip-masq" | default dict }}
{{- $written := dig "metadata" "annotations" "ip-masq/written" "" $live }}
{{- if and $policy (ne $digest $written) (not .Values.uninstall) }}
{{- $isEdited := and $live.data (not (has (toJson $live.data | sha256sum) (list $written $digest))) }}
{{- if and $isEdited (not .Values.overwriteEdits) }}
{{- fail "the ConfigMap ip-masq holds a policy that this chart did not write, and the value config differs from it. Leave config out to keep the ConfigMap's, or set overwriteEdits=true to replace it" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ip-masq.metadata" . | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
    ip-masq/written: {{ $digest | quote }}
data:
  {{- dict "policy.yaml" $policy | toYaml | nindent 2 }}
{{- end }}
