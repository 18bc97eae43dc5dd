# Alert rules for agents that are scraped under job="flashckpt". Check changes with:
#   promtool test rules deploy/prometheus/alerts_test.yaml
groups:
  - name: flashckpt
    rules:
      - alert: FlashckptAgentDown
        expr: up{job="flashckpt"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer. Run flashckpt status there.

      - alert: FlashckptSavesFailing
        expr: increase(flashckpt_failures_total{kind=~"save|persist"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A {{ $labels.kind }} failed on {{ $labels.instance }}. flashckpt status shows the error.

      - alert: FlashckptPruningFails
        expr: increase(flashckpt_failures_total{kind="prune"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot remove old saves, so the disk will fill.

      # Set the limit to about three of your intervals between DISK saves.
      - alert: FlashckptNothingDurable
        expr: min by (run) (flashckpt_durable_age_seconds and flashckpt_trainers > 0) > 7200
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The newest save of {{ $labels.run }} on disk is over two hours old.

      - alert: FlashckptDiskBehind
        expr: flashckpt_pending_writes > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The disk has not caught up with {{ $labels.run }} for 30 minutes.

      - alert: FlashckptReplicasBehind
        expr: flashckpt_peer_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Saves of {{ $labels.run }} on {{ $labels.instance }} do not reach their peers.

      - alert: FlashckptMemoryNearlyFull
        expr: flashckpt_memory_used_bytes / flashckpt_memory_budget_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Slots take over 95% of the budget on {{ $labels.instance }}. A larger save would fail.

      - alert: FlashckptStallsTraining
        expr: >-
          rate(flashckpt_stall_seconds_sum[30m])
          / on (job, instance) sum by (job, instance) (flashckpt_trainers > 0) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Trainers on {{ $labels.instance }} spend over a tenth of their time in save_checkpoint.
