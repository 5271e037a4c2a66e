apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ip-masq
  labels:
    app.kubernetes.io/name: ip-masq
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ip-masq
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ip-masq
    spec:
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # The rules live in the node's network namespace.
      hostNetwork: true
      # It never talks to the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: agent
          image: localhost/ip-masq:0.2.0
          args:
            - agent
            - --host-root=/host
            # The first of these that holds a file is the policy.
            - --policy-from=/policy/ip-masq-agent
            - --policy-from=/policy/ip-masq
            - --metrics-addr=127.0.0.1:9641
          securityContext:
            privileged: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop:
                - ALL
              add:
                - NET_ADMIN # NAT rules and conntrack
                - NET_RAW # iptables-legacy opens a raw socket
                - SYS_CHROOT # running the node's own iptables, since the image has none
                - DAC_OVERRIDE # /opt/cni/bin often belongs to the user who packed its archive
          # The health check answers once the plugin is installed, which has to
          # wait for the network's own DaemonSet on a new node.
          startupProbe:
            httpGet: &health
              host: 127.0.0.1
              port: 9641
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
            requests:
              cpu: 10m
              memory: 32Mi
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
