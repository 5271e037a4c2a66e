{{- $exposed := or .Values.metrics.expose .Values.metrics.podMonitor.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "ip-masq.metadata" . | nindent 2 }}
    app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  {{- with include "ip-masq.policy" . }}
  annotations:
    # For tools that compare releases and overlook hooks. It restarts no pod.
    ip-masq/config: {{ sha256sum . | quote }}
  {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ip-masq
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "ip-masq") (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "agent") (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      # The rules live in the node's network namespace.
      hostNetwork: true
      # The pod's resolv.conf then names the cluster's DNS, which hosts trusts. Neither
      # container depends on it: both look names up by the node's file.
      dnsPolicy: ClusterFirstWithHostNet
      serviceAccountName: ip-masq
      # Only the container "kube" gets a token.
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: agent
          {{- include "ip-masq.image" . | nindent 10 }}
          args:
            - agent
            - --host-root=/host
            # Both count, and the second has the last word.
            - --policy-from=/policy/ip-masq-agent
            - --policy-from=/policy/ip-masq
            - --metrics-addr={{ $exposed | ternary "[$(NODE_IP)]" "127.0.0.1" }}:{{ .Values.metrics.port }}
            - --check-interval={{ .Values.checkInterval }}
            - --status-dir=/status
            {{- range .Values.conflists }}
            - {{ include "ip-masq.argument" (print "--conflist=" .) }}
            {{- end }}
            {{- with .Values.binDir }}
            - {{ include "ip-masq.argument" (print "--bin-dir=" .) }}
            {{- end }}
            {{- if ne .Values.dataDir "/var/lib/cni/ip-masq" }}
            - {{ include "ip-masq.argument" (print "--data-dir=" .Values.dataDir) }}
            {{- end }}
            {{- with .Values.logFlows }}
            - {{ include "ip-masq.argument" (print "--flow-log=" (eq . "stdout" | ternary "/dev/stdout" .)) }}
            {{- end }}
            {{- if .Values.uninstall }}
            - --uninstall
            {{- if .Values.forceUninstall }}
            - --force
            {{- end }}
            {{- end }}
          {{- if $exposed }}
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
              protocol: TCP
          {{- end }}
          securityContext:
            {{- include "ip-masq.securityContext" . | nindent 12 }}
            capabilities:
              drop:
                - ALL
              add:
                - NET_ADMIN # NAT rules, conntrack and floating addresses
                - NET_RAW # announcing a floating address; iptables-legacy opens a raw socket
                - SYS_CHROOT # running the node's own iptables, since the image has none
                - DAC_OVERRIDE # /opt/cni/bin often belongs to the user who packed its archive
                {{- if .Values.allowTrace }}
                - SYS_ADMIN # trace and doctor send a packet from a pod's network namespace
                {{- end }}
          # The health check passes once the plugin is installed, which has to
          # wait for the network's own DaemonSet on a new node.
          startupProbe:
            httpGet: &health
              {{- if not $exposed }}
              host: 127.0.0.1
              {{- end }}
              port: {{ .Values.metrics.port }}
              path: /healthz
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: *health
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 10
          resources:
            {{- toYaml .Values.resources.agent | nindent 12 }}
          volumeMounts:
            - name: host
              mountPath: /host
              # Otherwise this pod would pin other pods' volumes and namespaces.
              mountPropagation: HostToContainer
            - name: ip-masq-agent
              mountPath: /policy/ip-masq-agent
              readOnly: true
            - name: ip-masq
              mountPath: /policy/ip-masq
              readOnly: true
            - name: status
              mountPath: /status
        {{- if not .Values.uninstall }}
        - name: kube
          {{- include "ip-masq.image" . | nindent 10 }}
          command:
            - /ip-masq-kube
          args:
            - {{ include "ip-masq.argument" (print "--data-dir=/data/" (base .Values.dataDir)) }}
            - --status-dir=/status
            - --lease-namespace={{ include "ip-masq.leaseNamespace" . }}
            {{- if include "ip-masq.hasStatus" . }}
            - --policy-namespace=$(POD_NAMESPACE)
            {{- end }}
            {{- if .Values.startupTaint.enabled }}
            - --startup-taint={{ .Values.startupTaint.key }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            {{- with .Values.apiServer.host }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ quote . }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ quote $.Values.apiServer.port }}
            {{- end }}
          securityContext:
            {{- include "ip-masq.securityContext" . | nindent 12 }}
            capabilities:
              drop:
                - ALL
          resources:
            {{- toYaml .Values.resources.kube | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /data
              mountPropagation: HostToContainer
            - name: status
              mountPath: /status
              readOnly: true
            - name: resolv-conf
              mountPath: /etc/resolv.conf
              readOnly: true
            - name: token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
        {{- end }}
      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: ip-masq-agent
          configMap:
            name: ip-masq-agent
            optional: true
        - name: ip-masq
          configMap:
            name: ip-masq
            optional: true
        - name: status
          emptyDir: {}
        {{- if not .Values.uninstall }}
        # The folder above the dataDir, which may itself be removed and made again.
        - name: data
          hostPath:
            path: {{ dir .Values.dataDir | quote }}
            type: DirectoryOrCreate
        - name: resolv-conf
          hostPath:
            path: /etc/resolv.conf
            type: File
        - name: token
          projected:
            sources:
              - serviceAccountToken:
                  path: token
              - configMap:
                  name: kube-root-ca.crt
                  items:
                    - key: ca.crt
                      path: ca.crt
        {{- end }}
