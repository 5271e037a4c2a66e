# Generated from deploy/helm/ip-masq by make manifests.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ip-masq
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: ip-masq
    app.kubernetes.io/version: "0.3.0"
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
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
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
          image: "localhost/ip-masq:0.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --host-root=/host
            # Both count, and the second has the last word.
            - --policy-from=/policy/ip-masq-agent
            - --policy-from=/policy/ip-masq
            - --metrics-addr=127.0.0.1:9641
            - --check-interval=1m
            - --status-dir=/status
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
                - NET_ADMIN # NAT rules, conntrack and floating addresses
                - NET_RAW # announcing a floating address; iptables-legacy opens a raw socket
                - SYS_CHROOT # running the node's own iptables, since the image has none
                - DAC_OVERRIDE # /opt/cni/bin often belongs to the user who packed its archive
                - SYS_ADMIN # trace and doctor send a packet from a pod's network namespace
          # The health check passes once the plugin is installed, which has to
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
            - name: status
              mountPath: /status
        - name: kube
          image: "localhost/ip-masq:0.3.0"
          imagePullPolicy: IfNotPresent
          command:
            - /ip-masq-kube
          args:
            - "--data-dir=/data/ip-masq"
            - --status-dir=/status
            - --lease-namespace=ip-masq-leases
            - --policy-namespace=$(POD_NAMESPACE)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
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
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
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
        # The folder above the dataDir, which may itself be removed and made again.
        - name: data
          hostPath:
            path: "/var/lib/cni"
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
