# For `promtool test rules`.
rule_files: [../../../deploy/prometheus/alerts.yml]

tests:
  - name: a healthy coordinator raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="gradsync"}', values: 1+0x30 }
      - { series: 'gradsync_findings_total{kind="aborted", severity="error"}', values: 0+1x30 }
      - { series: 'gradsync_findings_total{kind="stall", severity="warning"}', values: 0+1x30 }
      - { series: 'gradsync_job_silent_ranks{name="a"}', values: 0+0x30 }
      - { series: 'gradsync_job_steps_total{name="a"}', values: 0+9x30 }
      - { series: 'gradsync_job_steps_total{name="starting"}', values: 0+0x30 }
      - { series: 'gradsync_job_step_seconds{name="a"}', values: 1+0x30 }
      - { series: 'gradsync_job_wait_seconds{name="a"}', values: 0.1+0x30 }
      - { series: gradsync_history_failing, values: 0+0x30 }
      - { series: 'gradsync_refusals_total{reason="token"}', values: 0+1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - { series: 'up{job="gradsync"}', values: 0+0x30 }
      - { series: 'gradsync_findings_total{kind="rank-died", severity="error"}', values: 0+0x20 1+0x9 }
      - { series: 'gradsync_job_silent_ranks{name="a"}', values: 1+0x30 }
      - { series: 'gradsync_job_steps_total{name="a"}', values: 7+0x30 }
      - { series: 'gradsync_job_step_seconds{name="a"}', values: 1+0x30 }
      - { series: 'gradsync_job_wait_seconds{name="a"}', values: 0.5+0x30 }
      - { series: gradsync_history_failing, values: 1+0x30 }
      - { series: 'gradsync_refusals_total{reason="token"}', values: 0+9x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="GradsyncDown"}', value: 1 }
          - { labels: '{alertname="GradsyncJobStopped"}', value: 1 }
          - { labels: '{alertname="GradsyncRankSilent"}', value: 1 }
          - { labels: '{alertname="GradsyncJobStalled"}', value: 1 }
          - { labels: '{alertname="GradsyncJobWaitsForARank"}', value: 1 }
          - { labels: '{alertname="GradsyncHistoryFailing"}', value: 1 }
          - { labels: '{alertname="GradsyncRefusingClients"}', value: 1 }
