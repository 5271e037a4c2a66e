{{/* Two hooks that come before the ConfigMap's, and fail the release if the policy is bad. */}}
{{- define "ip-masq.validation" -}}
{{- $policy := include "ip-masq.policy" . }}
{{- /* A name of its own, so that kubelet cannot show the pod an earlier one from its cache. */}}
{{- $candidate := printf "ip-masq-validate-%s" (sha256sum $policy | trunc 10) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $candidate }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
# Not data, so that a check of the rendered chart reads the policy only once.
binaryData:
  policy.yaml: {{ b64enc $policy }}
---
apiVersion: v1
kind: Pod
metadata:
  name: ip-masq-validate
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  restartPolicy: Never
  # So it runs also on a cluster whose network is not up yet.
  hostNetwork: true
  automountServiceAccountToken: false
  enableServiceLinks: false
  nodeSelector:
    kubernetes.io/os: linux
  # Not the DaemonSet's tolerations, which admit dead nodes too.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
    - {key: {{ .Values.startupTaint.key | quote }}, operator: Exists}
  {{- with .Values.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: validate
      {{- include "ip-masq.image" . | nindent 6 }}
      args: [validate, /config]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        {{- include "ip-masq.securityContext" . | nindent 8 }}
        capabilities:
          drop: [ALL]
      resources:
        {{- toYaml .Values.resources.agent | nindent 8 }}
      volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
  volumes:
    - name: config
      projected:
        sources:
          # The nodes read both together.
          - configMap:
              name: ip-masq-agent
              optional: true
              items: [{key: config, path: ip-masq-agent}]
          - configMap:
              name: {{ $candidate }}
{{- end }}
