# These expect the labels job="ip-masq" and node, which the PodMonitor sets.
groups:
  - name: ip-masq
    rules:
      - alert: IPMasqBadPolicy
        expr: ip_masq_policy_fault == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} refuses the policy, and stays on its last good one"
      - alert: IPMasqFault
        expr: ip_masq_findings{level="fault", check!="policy"} > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} fails the check {{ $labels.check }}; pods may have the wrong source"
      - alert: IPMasqNotAsConfigured
        expr: ip_masq_findings{level="warning", check=~"configmap|rewrites"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} warns of {{ $labels.check }}; see the Node's Events"
      - alert: IPMasqPortsRunningOut
        expr: ip_masq_source_ports_used_ratio >= 0.75
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} is running out of source ports toward a server; ip_masq_source_ports_held says who has them"
      - alert: IPMasqSyncStale
        expr: time() - ip_masq_last_good_sync_timestamp_seconds > 3600 unless on (job, instance) ip_masq_policy_fault == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} has had no good sync for an hour"
      - alert: IPMasqDown
        expr: up{job="ip-masq"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "the agent on {{ $labels.node }} does not answer; edits and labels do not reach that node"
