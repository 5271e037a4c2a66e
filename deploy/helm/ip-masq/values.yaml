# The policy: a map of settings, or the text of a policy file. It is written to
# the ConfigMap ip-masq when this value changes, and at no other time. With
# neither, the policy is empty: a network that is masqueraded already stays as it is.
config: null
# Writes config without `ip-masq validate`, which needs a node to run on.
skipValidation: false
# Lets a changed config replace a ConfigMap that someone has edited.
overwriteEdits: false

image:
  # The name inside dist/ip-masq-image.tar. Once you have pushed the image, set
  # its name in your registry.
  repository: localhost/ip-masq
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Paths on the node. Empty means the usual folders.
conflists: []
binDir: ""
dataDir: /var/lib/cni/ip-masq

# Logs each translated connection: a file on the node, or "stdout" for the pod's log.
logFlows: ""

# Gives the agent CAP_SYS_ADMIN. Without it `ip-masq trace` cannot run in the
# pod, doctor checks less, and senders go on using a gateway that cannot forward.
allowTrace: true

# The time between runs of doctor, for metrics and Events.
checkInterval: 1m

# Defines the resource ipmasqnodes, in which each Node says how it stands.
nodeStatus: true

# The chart makes it, for the Leases of floating addresses. The DaemonSet may write any Lease there.
leaseNamespace: ip-masq-leases

startupTaint:
  # Removes the taint from each Node once the policy is in force there, and lets
  # the DaemonSet patch Nodes. It is for your node pools to set the taint.
  enabled: false
  key: ip-masq/not-ready

metrics:
  port: 9641
  # Listens on the node's address, not on loopback, and names the port "metrics".
  expose: false
  # These two need the Prometheus Operator. The PodMonitor implies expose.
  podMonitor:
    enabled: false
    interval: 1m
    labels: {}
  alerts:
    enabled: false
    labels: {}

# For nodes on which the Service "kubernetes" does not work yet when the pod starts.
apiServer:
  host: ""
  port: 6443

# Puts every node back as it was. Once the pods are ready, run `helm uninstall`.
uninstall: false
# Goes on although running pods have no other plugin that masquerades them.
forceUninstall: false

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
podLabels: {}
maxUnavailable: 10%
# Under enforcing SELinux: {type: spc_t}
seLinuxOptions: {}
resources:
  agent:
    requests:
      cpu: 10m
      memory: 32Mi
  kube:
    requests:
      cpu: 10m
      memory: 32Mi
