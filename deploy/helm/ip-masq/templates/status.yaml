{{- if include "ip-masq.hasStatus" . -}}
# Not in the chart's folder crds, which an upgrade would pass over.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipmasqnodes.ip-masq.internal
  labels:
    app.kubernetes.io/name: ip-masq
spec:
  group: ip-masq.internal
  scope: Cluster
  names:
    kind: IPMasqNode
    plural: ipmasqnodes
    singular: ipmasqnode
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Policy, type: string, jsonPath: .status.policy}
        - {name: Revision, type: string, jsonPath: .status.revision}
        - {name: Pods, type: integer, jsonPath: .status.pods}
        - {name: Gateways, type: string, jsonPath: .status.gateways}
        - {name: Holds, type: string, jsonPath: .status.holds}
        - {name: Faults, type: string, jsonPath: .status.faults}
        - {name: Message, type: string, jsonPath: ".status.messages[0]", priority: 1}
      schema:
        openAPIV3Schema:
          description: How ip-masq stands on the Node of this name, as that Node last said.
          type: object
          properties:
            status:
              type: object
              properties:
                policy:
                  description: What has become of the current ConfigMaps on the Node.
                  type: string
                  enum: [InForce, Pending, Rejected, NotInstalled]
                revision:
                  description: The start of the ID of the policy that a new pod gets.
                  type: string
                pods:
                  description: The running pods that have a policy.
                  type: integer
                gateways:
                  description: The gateways that the Node serves, or stands by for.
                  type: string
                holds:
                  description: The floating addresses that the Node has.
                  type: string
                faults:
                  description: The checks of ip-masq doctor that have a fault.
                  type: string
                messages:
                  description: What those faults are.
                  type: array
                  items: {type: string}
{{- end }}
