# Prometheus rules for custodians, scraped as the job `sledger-custodian`. With several sites, give each
# target a `site` label. A standby's gauges are stale, so most rules ask only the leader.
groups:
  - name: sledger-custodian
    rules:
      - alert: SledgerCustodianDown
        expr: up{job="sledger-custodian"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The custodian does not answer. Its meters buffer meanwhile.

      - alert: SledgerCustodianNoLeader
        expr: max without (instance) (sledger_custodian_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No custodian leads the site. Check the database.

      - alert: SledgerCustodianForeignRoot
        expr: sledger_custodian_foreign_root == 1 and on (instance) sledger_custodian_leader == 1
        labels: {severity: critical}
        annotations:
          summary: The Ledger holds a root that was not built here. The key may be stolen.

      - alert: SledgerCustodianHourLate
        expr: time() - sledger_custodian_next_hour_timestamp_seconds > 70 * 60 and on (instance) sledger_custodian_leader == 1
        labels: {severity: critical}
        annotations:
          summary: An hour is over ten minutes late. See /health.

      - alert: SledgerCustodianFailing
        expr: sledger_custodian_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The task {{ $labels.task }} keeps failing. See /health.

      - alert: SledgerCustodianGasLow
        expr: sledger_custodian_posts_affordable < 72 and on (instance) sledger_custodian_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The key can pay for less than three days of posts. Fund it.

      - alert: SledgerCustodianFeeCapped
        expr: sledger_custodian_fee_capped == 1 and on (instance) sledger_custodian_leader == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A transaction is held back by max_fee_gwei.

      - alert: SledgerCustodianSilentMeters
        expr: sledger_custodian_silent_meters > 0 and on (instance) sledger_custodian_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Meters are silent. `sledger custodian status` names them.

      - alert: SledgerCustodianSkewedMeters
        expr: sledger_custodian_skewed_meters > 0 and on (instance) sledger_custodian_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Meters' clocks are over 30 s off. `sledger custodian status` names them.

      - alert: SledgerCustodianUnbilledGpus
        expr: sledger_custodian_unbilled_gpus > 0 and on (instance) sledger_custodian_leader == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: GPUs are held with no agreement, and earn nothing. `sledger custodian status` names the holders.

      - alert: SledgerCustodianAgreementExpiring
        expr: sledger_custodian_expiring_agreements > 0 and on (instance) sledger_custodian_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An agreement ends within 14 days. `sledger custodian status` names it.

      - alert: SledgerCustodianBundlesUnkept
        expr: sledger_custodian_unkept_bundles > 0 and on (instance) sledger_custodian_leader == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Posted bundles are missing from the folder or from Kubo.

      - alert: SledgerCustodianDiskLow
        expr: sledger_custodian_free_bytes < 5e9 and on (instance) sledger_custodian_leader == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The custodian's disk is nearly full. On a full disk it takes no samples.
