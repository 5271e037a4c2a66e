nonMasqueradeCIDRs:
  - 10.240.0.0/16
  - fd00:240::1/32
masqueradeCIDRs: [10.240.7.0/24]
masquerade: true
masqLinkLocal: true
masqLinkLocalIPv6: false
enableIPv6: true
randomFully: false
toPorts: 2000-2999,5000-8999
masqueradeInterfaces: [eth0, ens*]
dropInvalid: true
snat:
  - {to: 192.0.2.9, destinations: [203.0.113.0/24], protocol: tcp, ports: [22]}
workloads:
  - match: {K8S_POD_NAMESPACE: "bill*"}
    nonMasqueradeCIDRs: [10.128.0.0/16]
    snat: [{to: 192.0.2.10}]
    randomFully: true
allowRequests: {nonMasqueradeCIDRs: [10.0.0.0/8], masqueradeCIDRs: [10.240.0.0/16], snatTo: [192.0.2.8/29]}
yieldMark: 0x4010
sweep: false
resyncInterval: 5m
comments: off
logLevel: error
