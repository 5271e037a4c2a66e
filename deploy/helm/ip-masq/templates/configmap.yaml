{{- /*
The ConfigMap is a hook, and so no part of the release: Helm would otherwise
undo an operator's edit at each upgrade and rollback. Its annotation is the
digest of what the chart last wrote, which tells whether the value has changed
since, and whether the ConfigMap has.
*/}}
{{- $upgradeKey := "00-upgrade.yaml" }}
{{- $policy := include "ip-masq.policy" . }}
{{- $digest := dict "policy.yaml" $policy | toJson | sha256sum }}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace "ip-masq" | default dict }}
{{- $liveData := $live.data | default dict }}
{{- $data := omit $liveData $upgradeKey }}
{{- $written := dig "metadata" "annotations" "ip-masq/written" "" $live }}

{{- $isNew := and $policy (ne $digest $written) (not .Values.uninstall) }}
{{- if $isNew }}
{{- $isEdited := and $data (not (has (toJson $data | sha256sum) (list $written $digest))) }}
{{- if and $isEdited (not .Values.overwriteEdits) }}
{{- fail "the ConfigMap ip-masq holds a policy that this chart did not write, and the value config differs from it. Leave config out to keep the ConfigMap's, or set overwriteEdits=true to replace it" }}
{{- end }}
{{- $data = dict "policy.yaml" $policy }}
{{- $written = $digest }}
{{- end }}

{{- /*
An upgrade from before 0.3.0, whose DaemonSet has no version label, writes out
that time's defaults. They stay until the policy has a masquerade key of its own.
*/}}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace "ip-masq" }}
{{- $isEarlier := and $running (not (dig "metadata" "labels" "app.kubernetes.io/version" "" $running)) (not .Values.uninstall) }}
{{- $agents := (lookup "v1" "ConfigMap" .Release.Namespace "ip-masq-agent" | default dict).data | default dict }}
{{- $kept := get $liveData $upgradeKey }}
{{- if and $isEarlier (not $kept) }}
{{- $kept = "# From helm upgrade: the default before 0.3.0. A masquerade key in another file overrules it.\nmasquerade: true\n" }}
{{- if not (or $data $agents) }}
{{- $data = dict "policy.yaml" "nonMasqueradeCIDRs: [rfc1918, kubernetes-pods, kubernetes-nodes]\n" }}
{{- $written = toJson $data | sha256sum }}
{{- end }}
{{- end }}
{{- if and $kept (not (include "ip-masq.namesMasquerade" (concat (values $data) (values $agents)))) }}
{{- $_ := set $data $upgradeKey $kept }}
{{- end }}

{{- if and $isNew (not .Values.skipValidation) }}
{{- include "ip-masq.validation" . }}
---
{{- end }}
{{- if or $isNew (and $isEarlier (ne (toJson $data) (toJson $liveData))) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict "app.kubernetes.io/name" "ip-masq") (dig "metadata" "labels" dict $live) | toYaml | nindent 4 }}
  annotations:
    {{- $own := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation" "ip-masq/written" $written }}
    {{- merge $own (dig "metadata" "annotations" dict $live) | toYaml | nindent 4 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- if and $live.binaryData (not $isNew) }}
binaryData:
  {{- toYaml $live.binaryData | nindent 2 }}
{{- end }}
{{- end }}
