# Prometheus alert rules. Scrape each cluster as a job of its own, whose name starts with tidings.
groups:
  - name: tidings
    rules:
      - alert: TidingsNotScraped
        expr: up{job=~"tidings.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics."

      - alert: TidingsAllNodesDown
        expr: max by (job) (up{job=~"tidings.*"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node of {{ $labels.job }} gives metrics."

      - alert: TidingsMajorityLost
        expr: min by (job) (tidings_condition{kind="majority-lost"}) == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No node of {{ $labels.job }} reaches a majority, so nothing can be stored."

      - alert: TidingsRedundancyLost
        expr: max by (job) (tidings_condition{kind="redundancy-lost"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} would not survive another failure. See tidings cluster health."

      - alert: TidingsReplicaLags
        expr: tidings_condition{kind=~"replica-lagging|replica-damaged"} == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not have all that is committed ({{ $labels.kind }})."

      - alert: TidingsClockSkew
        expr: tidings_condition{kind="clock-skew"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }} differs from the cluster's. See tidings cluster health."

      - alert: TidingsMemoryShort
        expr: tidings_condition{kind="memory-short"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.instance }} wait for memory. Look for stalled ones, or raise limits.memory."

      - alert: TidingsNodeDown
        expr: max by (job, peer) (tidings_peer_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node hears {{ $labels.peer }}. Stop no other until it is back or replaced."

      - alert: TidingsLinkDown
        expr: tidings_peer_up == 0 and on (job, peer) max by (job, peer) (tidings_peer_up) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not hear {{ $labels.peer }}, though others do."

      - alert: TidingsLaneHasNoLeader
        expr: max by (job, lane) (tidings_lane_is_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Lane {{ $labels.lane }} has no leader, so its publishers wait."

      - alert: TidingsCoordinatorHasNoLeader
        expr: max by (job) (tidings_coordinator_has_leader) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Changes to members, users and settings wait."

      - alert: TidingsFrequentFailovers
        expr: increase(tidings_failovers_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps taking {{ $labels.peer }} for dead. Look at its load, disk and network."

      - alert: TidingsStorageFull
        expr: tidings_storage_full == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses publishes for want of room."

      - alert: TidingsDiskFilling
        expr: >-
          tidings_storage_free_bytes < 0.15 * tidings_storage_used_bytes
          or predict_linear(tidings_storage_free_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or at this rate will be in six hours."

      - alert: TidingsLargeBacklog
        expr: max by (job, holder) (tidings_largest_backlog_bytes) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A quarter or more of the room for history is held by {{ $labels.holder }}. Read it, or delete it."

      - alert: TidingsDeadLetters
        expr: sum by (job) (increase(tidings_dead_letters_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A group or stage has given samples up. They are under $dead/."

      - alert: TidingsNearLimit
        expr: max by (job) (tidings_condition{kind="near-limit"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A lane of {{ $labels.job }} is near its limit on keys, ids or schedules. See tidings cluster health."

      - alert: TidingsSchedulesOverdue
        expr: max by (job, lane) (tidings_lane_schedule_overdue_seconds) > 10
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A schedule in lane {{ $labels.lane }} was due {{ $value | humanizeDuration }} ago, and has not fired."

      - alert: TidingsSchedulesDenied
        expr: sum by (job) (increase(tidings_denied_schedules_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The user of a schedule may no longer publish its sample. That is on $dead/$schedules."

      - alert: TidingsHistoryLost
        expr: increase(tidings_gaps_total{reason=~"evicted|damaged|name-expired"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Subscribers were told of a gap ({{ $labels.reason }}). See tidings cluster events."

      - alert: TidingsDroppingSamples
        expr: rate(tidings_dropped_samples_total{reason="queue-full"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops best-effort samples for slow subscribers."

      - alert: TidingsSubscriberLags
        expr: tidings_subscriber_lag_seconds > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A subscriber is {{ $value | humanizeDuration }} behind. See tidings top."

      - alert: TidingsStageHasNoCopy
        expr: max by (job, stage) (tidings_stage_active) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No copy of the stage {{ $labels.stage }} is active."

      - alert: TidingsSlowPublishing
        expr: histogram_quantile(0.99, rate(tidings_publish_latency_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Samples take over a second to be stored at {{ $labels.instance }}."

      - alert: TidingsCertificateExpiring
        expr: tidings_certificate_remaining_seconds < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A certificate of {{ $labels.instance }} ends in {{ $value | humanizeDuration }}."

      - alert: TidingsFailedSignIns
        expr: rate(tidings_failed_sign_ins_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing clients. Its log says whom."
