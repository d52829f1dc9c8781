# Prometheus rules. docs/operations.md has a runbook entry for each alert.
# If you changed the chart's schedulerName, or extend the default scheduler, change `scheduler=` below.
groups:
  - name: dra-extender
    rules:
      - alert: DraExtenderNoLeader
        expr: absent(dra_extender_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No dra-extender replica answers the scheduler, so its pods stay Pending.
      - alert: DraExtenderCacheStale
        expr: max without (kind) (dra_extender_cache_age_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: dra-extender has lost touch with the API server.
      - alert: DraExtenderBypassed
        expr: >-
          sum(rate(dra_extender_pods_bound_total{scheduler="dra-extender"}[10m])) > 0
          and sum(rate(dra_extender_verb_duration_seconds_count{verb="filter"}[10m])) == 0
          and max(dra_extender_leader - dra_extender_observing) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods are being bound, but the leader gets no filter calls.
      - alert: DraExtenderNodesOvercommitted
        expr: max(dra_extender_overcommitted_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: On some nodes, requests and claims together pass the allocatable.
      - alert: DraExtenderForeignBinds
        expr: sum(increase(dra_extender_foreign_binds_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Another scheduler is allocating devices, or filling nodes whose claims it cannot see.
      - alert: DraExtenderClaimsHidden
        expr: >-
          max by (resource) (dra_extender_node_hidden) > 0
          and on () count(dra_extender_webhook_ready) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Despite the webhook, some pods' claimed {{ $labels.resource }} is hidden from autoscalers and other schedulers.
      - alert: DraExtenderWebhookNotMirroring
        expr: sum by (cause) (increase(dra_extender_webhook_unmirrored_total{cause=~"Stale|Timeout|Fault"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook keeps leaving pods unmirrored ({{ $labels.cause }}).
      - alert: DraExtenderPodsDiverted
        expr: min(dra_extender_webhook_scheduler_live) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Our scheduler or its extender is down, so new pods go to the default scheduler, unchecked.
      - alert: DraExtenderWebhookCertificate
        expr: min(dra_extender_webhook_certificate_kept) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The webhook cannot keep its certificate current. Its Secret may have been deleted.
      - alert: DraExtenderPodsBlocked
        expr: max(dra_extender_blocked_pods) > 0 and max(dra_extender_longest_blocked_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods keep waiting although the scheduler sees room for them, so no autoscaler will help.
      - alert: DraExtenderWorkloadStarving
        expr: max(dra_extender_longest_blocked_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited for a node for over half an hour.
      - alert: DraExtenderBindsFailing
        expr: >-
          sum(rate(dra_extender_binds_total{result!="bound"}[10m]))
          / sum(rate(dra_extender_binds_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of binds fail or are refused.
      - alert: DraExtenderSlow
        expr: >-
          histogram_quantile(0.9, sum by (le) (rate(dra_extender_verb_duration_seconds_bucket{verb="filter"}[10m])))
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Filter takes over 50 ms for a tenth of pods.
      - alert: DraExtenderDevicesUnhealthy
        expr: max by (node, driver, pool, device) (dra_extender_broken_device) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Device {{ $labels.device }} of {{ $labels.driver }} on node {{ $labels.node }} is unhealthy.
      - alert: DraExtenderEvictionBreakerOpen
        expr: max by (driver) (dra_extender_eviction_breaker_open) > 0
        labels: {severity: critical}
        annotations:
          summary: So many nodes report faults of {{ $labels.driver }} that we evict nobody for it.
      - alert: DraExtenderPodsOnBrokenDevices
        expr: max by (cause) (dra_extender_pods_on_broken_devices{cause!~"AdminAccess|Tolerated|TaintRule"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods stay on broken devices ({{ $labels.cause }}).
      - alert: DraExtenderPolicyInvalid
        expr: dra_extender_policy_valid == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The policy file is bad. The last good one applies until the next restart, which will fail.
      - alert: DraExtenderNodesClosed
        expr: max(dra_extender_closed_nodes) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Some nodes take no pod, because an object on them cannot be read.
      - alert: DraExtenderObjectsSkipped
        expr: sum by (kind) (increase(dra_extender_skipped_objects_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} could not be read.
