# promtool test rules ops/keeper-alerts.test.yml
rule_files: [keeper-alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="sledger-keeper"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: SledgerKeeperDown, eval_time: 24m}
      - alertname: SledgerKeeperDown
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: sledger-keeper, severity: critical}
            exp_annotations:
              summary: The keeper does not answer. An hour that is not claimed within seven days is never paid.

  - interval: 1m
    input_series:
      - series: sledger_keeper_failing{instance="mostly"}
        values: 0x29 1x9 0 1x9 0 1x9 0 1x9
      - series: sledger_keeper_failing{instance="briefly"}
        values: 0x29 1x9 0x40
    alert_rule_test:
      - {alertname: SledgerKeeperFailing, eval_time: 55m}
      - alertname: SledgerKeeperFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: mostly, severity: warning}
            exp_annotations:
              summary: The keeper's rounds keep failing. See /health.

  - interval: 1m
    input_series:
      # Two days and an hour from the start.
      - series: sledger_keeper_deadline_timestamp_seconds{instance="late"}
        values: 176400x80
      - series: sledger_keeper_deadline_timestamp_seconds{instance="idle"}
        values: Inf+0x80
      - series: sledger_keeper_deadline_timestamp_seconds{instance="starting"}
        values: NaN+0x80
    alert_rule_test:
      - {alertname: SledgerKeeperDeadlineNear, eval_time: 74m}
      - alertname: SledgerKeeperDeadlineNear
        eval_time: 77m
        exp_alerts:
          - exp_labels: {instance: late, severity: critical}
            exp_annotations:
              summary: An unclaimed hour is less than two days from its deadline. See /health.
