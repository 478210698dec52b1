# promtool test rules ops/custodian-alerts.test.yml
rule_files: [custodian-alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="sledger-custodian"}
        values: 1x9 0x10
    alert_rule_test:
      - {alertname: SledgerCustodianDown, eval_time: 12m}
      - alertname: SledgerCustodianDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: sledger-custodian, severity: critical}
            exp_annotations:
              summary: The custodian does not answer. Its meters buffer meanwhile.

  - interval: 1m
    input_series:
      - series: sledger_custodian_leader
        values: 1x9 0x10
    alert_rule_test:
      - {alertname: SledgerCustodianNoLeader, eval_time: 12m}
      - alertname: SledgerCustodianNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No custodian leads the site. Check the database.

  - interval: 1m
    input_series:
      - series: sledger_custodian_foreign_root
        values: 0x9 1x10
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianForeignRoot, eval_time: 9m}
      - alertname: SledgerCustodianForeignRoot
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The Ledger holds a root that was not built here. The key may be stolen.

  - interval: 1m
    input_series:
      - series: sledger_custodian_next_hour_timestamp_seconds
        values: 0x80
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianHourLate, eval_time: 70m}
      - alertname: SledgerCustodianHourLate
        eval_time: 71m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: An hour is over ten minutes late. See /health.

  - interval: 1m
    input_series:
      - series: sledger_custodian_failing{task="post"}
        values: 0x9 1x10
    alert_rule_test:
      - {alertname: SledgerCustodianFailing, eval_time: 12m}
      - alertname: SledgerCustodianFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {task: post, severity: warning}
            exp_annotations:
              summary: The task post keeps failing. See /health.

  - interval: 1m
    input_series:
      - series: sledger_custodian_posts_affordable
        values: 99x9 71x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianGasLow, eval_time: 15m}
      - alertname: SledgerCustodianGasLow
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The key can pay for less than three days of posts. Fund it.

  - interval: 1m
    input_series:
      - series: sledger_custodian_fee_capped
        values: 0x9 1x10
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianFeeCapped, eval_time: 12m}
      - alertname: SledgerCustodianFeeCapped
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A transaction is held back by max_fee_gwei.

  - interval: 1m
    input_series:
      - series: sledger_custodian_silent_meters
        values: 0x9 3x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianSilentMeters, eval_time: 15m}
      - alertname: SledgerCustodianSilentMeters
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Meters are silent. `sledger custodian status` names them.

  - interval: 1m
    input_series:
      - series: sledger_custodian_skewed_meters
        values: 0x9 3x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianSkewedMeters, eval_time: 15m}
      - alertname: SledgerCustodianSkewedMeters
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Meters' clocks are over 30 s off. `sledger custodian status` names them.

  - interval: 1m
    input_series:
      - series: sledger_custodian_unkept_bundles
        values: 0x9 3x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianBundlesUnkept, eval_time: 20m}
      - alertname: SledgerCustodianBundlesUnkept
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Posted bundles are missing from the folder or from Kubo.

  - interval: 1m
    input_series:
      - series: sledger_custodian_free_bytes
        values: 9e9x9 1e9x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianDiskLow, eval_time: 20m}
      - alertname: SledgerCustodianDiskLow
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The custodian's disk is nearly full. On a full disk it takes no samples.

  - interval: 1m
    input_series:
      - series: sledger_custodian_unbilled_gpus
        values: 0x9 8x20
      - series: sledger_custodian_expiring_agreements
        values: 0x9 1x20
      - series: sledger_custodian_leader
        values: 1x80
    alert_rule_test:
      - {alertname: SledgerCustodianUnbilledGpus, eval_time: 15m}
      - {alertname: SledgerCustodianAgreementExpiring, eval_time: 15m}
      - alertname: SledgerCustodianUnbilledGpus
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: GPUs are held with no agreement, and earn nothing. `sledger custodian status` names the holders.
      - alertname: SledgerCustodianAgreementExpiring
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: An agreement ends within 14 days. `sledger custodian status` names it.
