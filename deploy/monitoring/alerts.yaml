# Prometheus rules for a fleet whose scrape jobs' names start with manylora. Set the thresholds to your own goals.
groups:
  - name: manylora-fleet
    rules:
      - alert: ManyloraDown
        expr: up{job=~"manylora.*"} == 0
        for: 15m # a large model takes minutes to start
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its log has the cause."
      - alert: ManyloraNoReplica
        # A router with no replica at all has no series for them, but it has a hit rate.
        expr: manylora:router_hit_rate unless on (job, instance) manylora:router_replica_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no replica to send requests to."
      - alert: ManyloraEngineStalled
        expr: manylora:engine_stalled_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has had work for a minute, and has made no progress."
      - alert: ManyloraShedding
        expr: sum by (job) (rate(manylora:router_shed_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Every replica's queue is full, and requests are refused. Add replicas.
      - alert: ManyloraSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (job, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.
      - alert: ManyloraPreempting
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of KV cache. Add replicas, or lower --adapter-memory."
      - alert: ManyloraRegistryAway
        expr: manylora:registry_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its registry. Adapters are served, but cannot be changed."
  - name: manylora-adapters
    rules:
      - alert: ManyloraAdapterFailing
        expr: >-
          sum by (job, adapter_name, digest) (rate(manylora:adapter_errors_total[5m]))
          / sum by (job, adapter_name, digest) (rate(manylora:adapter_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.adapter_name }} fail. Roll it back if this version is new."
      - alert: ManyloraAdapterRefused
        # A name's series begins at its first failure, which `increase` does not see.
        expr: >-
          count by (job, adapter_name) (
            increase(manylora:adapter_load_failures_total[10m]) > 0
            or manylora:adapter_load_failures_total > 0 unless last_over_time(manylora:adapter_load_failures_total[1h] offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.adapter_name }} was not loaded. Its last_error in /v1/adapters has the cause."
      - alert: ManyloraAdaptersThrashing
        expr: >-
          sum by (job) (rate(manylora:router_adapter_misses_total[5m]))
          > sum by (job) (rate(manylora:router_adapter_hits_total[5m])) + 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most requests wait for their adapter to load. Raise --adapter-memory, or add replicas.
      - alert: ManyloraDigestConflict
        expr: max by (job) (manylora:router_digest_conflicts) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Replicas serve different weights under one name. The router's page says which.
      - alert: ManyloraReplicaBehind
        expr: max by (job, replica) (manylora:router_replica_changes_behind) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has not taken a change, and gets no requests for that adapter."
