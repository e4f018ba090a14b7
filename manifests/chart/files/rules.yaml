# Alert rules for Prometheus. Every controller replica reports each rollout, hence `max by`.
groups:
- name: rampgate
  rules:
  - alert: RampgateControllerDown
    expr: absent(rampgate_leader == 1)
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: No Rampgate controller is deciding.
      description: Routers keep their last split, and no guardrail acts. `kubectl rampgate rollback` still works.
  - alert: RampgateStoreDown
    expr: min(rampgate_store_up) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Rampgate's database does not answer.
      description: Runs hold at their present share, and no guardrail acts until it is back.
  - alert: RampgateEvidenceStale
    expr: time() - max by (namespace, rollout) (rampgate_rollout_evidence_timestamp_seconds) > 120
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: No router of {{ $labels.namespace }}/{{ $labels.rollout }} has reported for {{ $value | humanizeDuration }}.
      description: No guardrail sees anything, and a run holds. Look at its router pods, or roll back.
  - alert: RampgateOutage
    expr: max by (namespace, rollout, reason) (rampgate_rollout_outage) == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.rollout }} has an outage: {{ $labels.reason }}."
      description: "`kubectl rampgate status {{ $labels.rollout }} -n {{ $labels.namespace }}` says what is wrong, and who serves."
  - alert: RampgateRolledBack
    expr: time() - max by (namespace, rollout) (rampgate_rollout_rollback_timestamp_seconds) < 900
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.rollout }} was rolled back."
      description: "`kubectl rampgate status {{ $labels.rollout }} -n {{ $labels.namespace }}` says why."
  - alert: RampgateBakeBreached
    expr: max by (namespace, rollout) (max_over_time(rampgate_rollout_bake_breached[5m])) == 1
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.rollout }} is failing just after a promotion."
      description: "`kubectl rampgate status {{ $labels.rollout }} -n {{ $labels.namespace }}` says who serves."
  - alert: RampgateLongHold
    expr: time() - max by (namespace, rollout) (rampgate_rollout_hold_timestamp_seconds) > 6 * 3600
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.rollout }} has been holding for {{ $value | humanizeDuration }}."
      description: "`kubectl rampgate status {{ $labels.rollout }} -n {{ $labels.namespace }}` says what it waits for."
  - alert: RampgateNotificationsFailing
    expr: sum by (kind) (increase(rampgate_notification_attempts_total{result="failed"}[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Rampgate cannot reach a {{ $labels.kind }} notifier.
      description: Messages wait in the outbox. The controller's log names the notifier and the cause.
  - alert: RampgateNotificationRefused
    expr: sum by (kind) (increase(rampgate_notification_attempts_total{result="refused"}[1h])) > 0
    labels: {severity: warning}
    annotations:
      summary: A {{ $labels.kind }} notifier refused a message, which is not sent again.
      description: The controller's log names the notifier. A wrong PagerDuty routing key does this.
  - alert: RampgateRolloutsHidden
    expr: sum(rampgate_rollouts) > 0 unless count(rampgate_rollout_run)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Prometheus may view no rollout, so no alert about one can fire.
      description: Scrape the controller with the token of an account that is bound to rampgate-viewer.
