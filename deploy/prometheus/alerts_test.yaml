# Each alert stays quiet at first, and then fires for just the series that it should.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: FlashckptAgentDown
    interval: 1m
    input_series:
      - series: 'up{job="flashckpt", instance="a"}'
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: FlashckptAgentDown, eval_time: 12m, exp_alerts: []}
      - alertname: FlashckptAgentDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: flashckpt, instance: a}
            exp_annotations:
              summary: The agent on a does not answer. Run flashckpt status there.

  - name: FlashckptSavesFailing
    interval: 1m
    input_series:
      - series: 'flashckpt_failures_total{instance="a", kind="persist"}'
        values: 0x9 1x20
      - series: 'flashckpt_failures_total{instance="a", kind="trainer"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: FlashckptSavesFailing, eval_time: 9m, exp_alerts: []}
      - alertname: FlashckptSavesFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, kind: persist}
            exp_annotations:
              summary: A persist failed on a. flashckpt status shows the error.

  - name: FlashckptPruningFails
    interval: 1m
    input_series:
      - series: 'flashckpt_failures_total{instance="a", kind="prune"}'
        values: 0x9 1x20
    alert_rule_test:
      - {alertname: FlashckptPruningFails, eval_time: 9m, exp_alerts: []}
      - alertname: FlashckptPruningFails
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, kind: prune}
            exp_annotations:
              summary: The agent on a cannot remove old saves, so the disk will fill.

  - name: FlashckptNothingDurable
    interval: 1m
    input_series:
      - series: 'flashckpt_durable_age_seconds{run="/live"}'
        values: 0+60x150
      - series: 'flashckpt_trainers{run="/live"}'
        values: 8x150
      - series: 'flashckpt_durable_age_seconds{run="/ended"}'
        values: 0+60x150
      - series: 'flashckpt_trainers{run="/ended"}'
        values: 0x150
    alert_rule_test:
      - {alertname: FlashckptNothingDurable, eval_time: 125m, exp_alerts: []}
      - alertname: FlashckptNothingDurable
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: critical, run: /live}
            exp_annotations:
              summary: The newest save of /live on disk is over two hours old.

  - name: FlashckptDiskBehind
    interval: 1m
    input_series:
      - series: 'flashckpt_pending_writes{run="/slow"}'
        values: 1x40
      - series: 'flashckpt_pending_writes{run="/fine"}'
        values: 1x15 0 1x24
    alert_rule_test:
      - {alertname: FlashckptDiskBehind, eval_time: 20m, exp_alerts: []}
      - alertname: FlashckptDiskBehind
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, run: /slow}
            exp_annotations:
              summary: The disk has not caught up with /slow for 30 minutes.

  - name: FlashckptReplicasBehind
    interval: 1m
    input_series:
      - series: 'flashckpt_peer_problems{instance="a", run="/r"}'
        values: 1x20
    alert_rule_test:
      - {alertname: FlashckptReplicasBehind, eval_time: 5m, exp_alerts: []}
      - alertname: FlashckptReplicasBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, run: /r}
            exp_annotations:
              summary: Saves of /r on a do not reach their peers.

  - name: FlashckptMemoryNearlyFull
    interval: 1m
    input_series:
      - series: 'flashckpt_memory_used_bytes{instance="a"}'
        values: 60x19 99x20
      - series: 'flashckpt_memory_budget_bytes{instance="a"}'
        values: 100x40
    alert_rule_test:
      - {alertname: FlashckptMemoryNearlyFull, eval_time: 19m, exp_alerts: []}
      - alertname: FlashckptMemoryNearlyFull
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Slots take over 95% of the budget on a. A larger save would fail.

  - name: FlashckptStallsTraining
    interval: 1m
    input_series:
      - series: 'flashckpt_stall_seconds_sum{job="j", instance="slow"}'
        values: 0+96x90
      - series: 'flashckpt_trainers{job="j", instance="slow", run="/r"}'
        values: 8x90
      - series: 'flashckpt_stall_seconds_sum{job="j", instance="fine"}'
        values: 0+24x90
      - series: 'flashckpt_trainers{job="j", instance="fine", run="/r"}'
        values: 8x90
    alert_rule_test:
      - {alertname: FlashckptStallsTraining, eval_time: 20m, exp_alerts: []}
      - alertname: FlashckptStallsTraining
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: slow}
            exp_annotations:
              summary: Trainers on slow spend over a tenth of their time in save_checkpoint.
