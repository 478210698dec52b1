# Prometheus rules for keepers, scraped as the job `sledger-keeper`.
groups:
  - name: sledger-keeper
    rules:
      - alert: SledgerKeeperDown
        expr: up{job="sledger-keeper"} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The keeper does not answer. An hour that is not claimed within seven days is never paid.

      # A keeper that fails in most rounds gets little done, even if one works now and then.
      - alert: SledgerKeeperFailing
        expr: avg_over_time(sledger_keeper_failing[30m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The keeper's rounds keep failing. See /health.

      - alert: SledgerKeeperDeadlineNear
        expr: sledger_keeper_deadline_timestamp_seconds - time() < 2 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: An unclaimed hour is less than two days from its deadline. See /health.
