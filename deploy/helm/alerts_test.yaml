# promtool test rules deploy/helm/alerts_test.yaml
rule_files: [ip-masq/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a bad edit gives one alert, until it is mended
    interval: 1m
    input_series:
      - {series: 'ip_masq_policy_fault{job="ip-masq", instance="a", node="a", network="pods"}', values: 0 1x80 0x9}
      - {series: 'ip_masq_findings{job="ip-masq", instance="a", node="a", check="policy", level="fault"}', values: 0 1x80 0x9}
      - {series: 'ip_masq_last_good_sync_timestamp_seconds{job="ip-masq", instance="a", node="a"}', values: 1x81 4920+60x9}
    alert_rule_test:
      - {eval_time: 3m, alertname: IPMasqBadPolicy}
      - eval_time: 7m
        alertname: IPMasqBadPolicy
        exp_alerts:
          - exp_labels: {job: ip-masq, instance: a, node: a, network: pods, severity: warning}
            exp_annotations: {summary: "a refuses the policy, and stays on its last good one"}
      - {eval_time: 80m, alertname: IPMasqFault}
      - {eval_time: 80m, alertname: IPMasqSyncStale}
      - {eval_time: 85m, alertname: IPMasqBadPolicy}

  - name: a fault that lasts is critical, and a passing one or a warning is not
    interval: 1m
    input_series:
      - {series: 'ip_masq_findings{node="a", check="masqueraders", level="fault"}', values: 1x40}
      - {series: 'ip_masq_findings{node="b", check="agent", level="fault"}', values: 1x5 0x35}
      - {series: 'ip_masq_findings{node="c", check="masqueraders", level="warning"}', values: 1x40}
      - {series: 'ip_masq_findings{node="d", check="configmap", level="warning"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 5m, alertname: IPMasqFault}
      - eval_time: 11m
        alertname: IPMasqFault
        exp_alerts:
          - exp_labels: {node: a, check: masqueraders, level: fault, severity: critical}
            exp_annotations: {summary: "a fails the check masqueraders; pods may have the wrong source"}
      - eval_time: 31m
        alertname: IPMasqNotAsConfigured
        exp_alerts:
          - exp_labels: {node: d, check: configmap, level: warning, severity: warning}
            exp_annotations: {summary: "d warns of configmap; see the Node's Events"}

  - name: ports that stay short give an alert, and a burst does not
    interval: 1m
    input_series:
      - {series: 'ip_masq_source_ports_used_ratio{node="a"}', values: 0.8x10}
      - {series: 'ip_masq_source_ports_used_ratio{node="b"}', values: 0.9x2 0.7x8}
    alert_rule_test:
      - eval_time: 6m
        alertname: IPMasqPortsRunningOut
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations: {summary: "a is running out of source ports toward a server; ip_masq_source_ports_held says who has them"}

  - name: an agent that has stopped syncing or answering
    interval: 1m
    input_series:
      - {series: 'ip_masq_last_good_sync_timestamp_seconds{job="ip-masq", instance="a", node="a"}', values: 1x80}
      - {series: 'ip_masq_last_good_sync_timestamp_seconds{job="ip-masq", instance="b", node="b"}', values: 1+60x80}
      - {series: 'up{job="ip-masq", node="b"}', values: 1x80}
      - {series: 'up{job="ip-masq", node="c"}', values: 0x80}
      - {series: 'up{job="other", node="c"}', values: 0x80}
    alert_rule_test:
      - {eval_time: 65m, alertname: IPMasqSyncStale}
      - eval_time: 75m
        alertname: IPMasqSyncStale
        exp_alerts:
          - exp_labels: {job: ip-masq, instance: a, node: a, severity: warning}
            exp_annotations: {summary: "a has had no good sync for an hour"}
      - eval_time: 11m
        alertname: IPMasqDown
        exp_alerts:
          - exp_labels: {job: ip-masq, node: c, severity: warning}
            exp_annotations: {summary: "the agent on c does not answer; edits and labels do not reach that node"}
