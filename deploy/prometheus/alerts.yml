# Prometheus alerting rules on gradsyncd's metrics.
groups:
  - name: gradsync
    rules:
      - alert: GradsyncDown
        expr: up{job="gradsync"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its jobs train on, with no diagnosis."

      - alert: GradsyncJobStopped
        expr: increase(gradsync_findings_total{severity="error", kind!="aborted"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A job was stopped by {{ $labels.kind }}. See gradsyncctl jobs."

      - alert: GradsyncRankSilent
        expr: gradsync_job_silent_ranks > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.name }} has a rank that is frozen or cut off."

      - alert: GradsyncJobStalled
        expr: changes(gradsync_job_steps_total[15m]) == 0 and gradsync_job_steps_total offset 15m > 0
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.name }} has taken no step for 15 minutes."

      - alert: GradsyncJobWaitsForARank
        expr: gradsync_job_wait_seconds > 0.3 * gradsync_job_step_seconds
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "Job {{ $labels.name }} spends over 30% of each step waiting for its slowest rank."

      - alert: GradsyncHistoryFailing
        expr: gradsync_history_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write its history."

      - alert: GradsyncRefusingClients
        expr: increase(gradsync_refusals_total[10m]) > 20
        labels: { severity: info }
        annotations:
          summary: "Clients are being refused: {{ $labels.reason }}."
