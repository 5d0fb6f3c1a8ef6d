# A Prometheus rule file for a scrape job named dedup-sidecar. The chart puts in each release's job and namespace.
# Each runbook_url is a path in this repository, and the chart puts prometheusRule.runbookBaseUrl before it.
groups:
  - name: dedup-sidecar
    rules:
      - alert: SidecarDown
        expr: up{job="dedup-sidecar"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: Its senders are buffering. Read the pod's events and its last log lines.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarNextHopDown
        expr: sidecar_next_hop_up{job="dedup-sidecar"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the next hop of its {{ $labels.listener }} listener"
          description: Output is queued and retried, and senders are pushed back once there is no room. The log has the cause.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarTenantStalled
        expr: sidecar_tenant_stalled_seconds{job="dedup-sidecar"} > 300 unless on (instance) sidecar_next_hop_up{job="dedup-sidecar"} == 0
        labels: {severity: warning}
        annotations:
          summary: "The next hop of {{ $labels.instance }} takes none of the output of {{ $labels.tenant }}"
          description: It is overloaded, or it fails on some of the records. The sidecar's log has its answer.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarStateFolderFailing
        expr: sidecar_store_failing{job="dedup-sidecar"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its state folder"
          description: Senders are pushed back. Check the volume's free space and its owner.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarStateFolderFilling
        expr: sidecar_store_bytes{job="dedup-sidecar"} / sidecar_store_budget_bytes{job="dedup-sidecar"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The state folder of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Restore the next hop, clear dead letters, or raise state.max_size.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarDeadLetters
        expr: sidecar_dead_letters{job="dedup-sidecar"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} dead letters"
          description: The next hop refused these records. List, resend or delete them with sidecar dead-letters.
          runbook_url: docs/guides/operating.md#logs-are-missing
      # In both of these, the rate catches a fault that comes and goes between scrapes.
      - alert: SidecarRetainFolderFailing
        expr: sidecar_retain_failing{job="dedup-sidecar", place="dir"} == 1 or rate(sidecar_retain_failures_total{job="dedup-sidecar", place="dir"}[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write retained records to its folder"
          description: Records pass unsuppressed, so the next hop gets more of them. Check the volume's free space and its owner, and whether the bucket is failing too.
          runbook_url: docs/guides/operating.md#get-lines-back
      - alert: SidecarRetainBucketFailing
        expr: sidecar_retain_failing{job="dedup-sidecar", place="bucket"} == 1 or rate(sidecar_retain_failures_total{job="dedup-sidecar", place="bucket"}[3m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot move retained records to its bucket"
          description: They wait in the folder, and records pass unsuppressed once it is full. Check the credentials and the network policy. The log has the cause.
          runbook_url: docs/guides/operating.md#get-lines-back
      - alert: SidecarPushingBack
        expr: sidecar_in_flight_bytes{job="dedup-sidecar"} / sidecar_in_flight_budget_bytes{job="dedup-sidecar"} > 0.9 and on (instance) sum by (instance) (sidecar_queue_depth{job="dedup-sidecar"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has filled max_in_flight"
          description: The next hop is slower than the senders. sidecar_tenant_queued_bytes says whose output waits.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarRefusingSenders
        expr: rate(sidecar_refusals_total{job="dedup-sidecar", reason!="busy"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing {{ $labels.listener }} senders: {{ $labels.reason }}"
          description: A sender may retry such a chunk for ever, or drop it. The log names the peer and the cause.
          runbook_url: docs/guides/operating.md#logs-are-missing
      - alert: SidecarConfigRejected
        expr: sidecar_config_ok{job="dedup-sidecar"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rejected its new configuration"
          description: It runs its last good rules or, with none, only the edits. The log has the cause.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarWaiting
        expr: sidecar_waiting{job="dedup-sidecar"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no records"
          description: Its configuration is wrong, or another server has its state folder. Senders buffer meanwhile.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarTeamFileBad
        expr: max by (namespace, job, tenant) (sidecar_tenant_file_bad{job="dedup-sidecar"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The file of the team {{ $labels.tenant }} is wrong"
          description: The team keeps its last good rules. A new server applies only its edits, or makes its senders buffer. sidecar top has the cause.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarTenantPausedLong
        expr: max by (namespace, job, tenant) (sidecar_tenant_paused_seconds{job="dedup-sidecar"}) > 4 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} has been paused for {{ $value | humanizeDuration }}"
          description: All of its records pass, and * stands for every tenant. If the incident is over, run sidecar resume, or remove paused from its file.
          runbook_url: docs/guides/operating.md#switch-it-off
      - alert: SidecarSharedStoreDown
        expr: sidecar_shared_up{job="dedup-sidecar"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not using the shared store"
          description: Each replica deduplicates alone, so more copies pass. Nothing is lost.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarCpuSaturated
        expr: rate(process_cpu_seconds_total{job="dedup-sidecar"}[5m]) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near the one core that it can use"
          description: Add replicas. A higher CPU limit will not help.
          runbook_url: docs/guides/operating.md#logs-are-late
      - alert: SidecarTooManyTenants
        expr: rate(sidecar_received_records_total{job="dedup-sidecar", tenant="(overflow)"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} passes the records of new tenants untouched"
          description: Raise max_tenants, or check that tenant_from is a field with few values.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarRuleErrors
        expr: sum by (namespace, job, tenant, rule) (rate(sidecar_rule_errors_total{job="dedup-sidecar"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rule {{ $labels.rule }} of {{ $labels.tenant }} keeps meeting values that it cannot handle"
          description: Try the rule on a sample with sidecar run.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarRuleMissingFields
        expr: sum by (namespace, job, tenant, rule) (rate(sidecar_rule_missing_fields_total{job="dedup-sidecar"}[5m])) / sum by (namespace, job, tenant, rule) (rate(sidecar_rule_received_records_total{job="dedup-sidecar"}[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the records of {{ $labels.tenant }} lack a field that rule {{ $labels.rule }} needs"
          description: They pass untouched. The field's name is probably mistyped.
          runbook_url: docs/guides/operating.md#a-rule-does-not-apply
      - alert: SidecarRuleEvicting
        expr: sum by (namespace, job, tenant, rule) (rate(sidecar_rule_evictions_total{job="dedup-sidecar"}[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Rule {{ $labels.rule }} of {{ $labels.tenant }} is short of room"
          description: It forgets keys or releases batches early, so it saves less. Raise its budget or shorten its window.
          runbook_url: docs/guides/operating.md#memory-is-high
