# Prometheus rules for nodetally. NodetallyDown expects the scrape job to be called "nodetally".
groups:
  - name: nodetally
    rules:
      # The devices that alerts are about. A cordon or a pause means that someone already knows.
      - record: device:nodetally_watched:info
        expr: |
          nodetally_device_in_capacity == 1
            unless on (job, instance, device) nodetally_device_reason{code=~"cordoned|paused"}
      - record: type:nodetally_capacity:sum
        expr: sum by (vendor, type) (nodetally_type_capacity)
      - record: type:nodetally_allocatable:sum
        expr: sum by (vendor, type) (nodetally_type_allocatable)
      - record: device:nodetally_memory_used:ratio
        expr: nodetally_device_memory_used_bytes / nodetally_device_memory_total_bytes
      # Devices that were on offer within the hour, and have since failed or gone with their node.
      - record: device:nodetally_newly_out:info
        expr: |
          max_over_time(nodetally_device_allocatable[1h]) == 1
            and on (job, instance, device) (
              nodetally_device_allocatable == 0
                and on (job, instance, device) device:nodetally_watched:info
                unless on (job, instance, device) nodetally_device_verdict{verdict="unknown"} == 1
            )
          or
          max_over_time(nodetally_device_allocatable[1h]) == 1
            and on (job, instance) up == 0
            unless on (job, instance) last_over_time(nodetally_node_cordoned[1h]) == 1

      # A fifth of the devices, on three nodes or more: one cause is likelier than many.
      - alert: NodetallyFleetOutage
        expr: |
          count by (job) (device:nodetally_newly_out:info)
            / count by (job) (max_over_time(nodetally_device_allocatable[1h]) == 1) >= 0.2
            and count by (job) (count by (job, instance) (device:nodetally_newly_out:info)) >= 3
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the devices have gone out within the hour"
          runbook_url: docs/runbook.md#nodetallyfleetoutage

      - alert: NodetallyDeviceUnhealthy
        expr: |
          nodetally_device_health{health=~"unhealthy|missing"} == 1
            and on (job, instance, device) device:nodetally_watched:info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is {{ $labels.health }}"
          runbook_url: docs/runbook.md#nodetallydeviceunhealthy

      - alert: NodetallyNodeUnhealthy
        expr: |
          nodetally_node_health{health="unhealthy"} == 1
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy, and offers nothing"
          runbook_url: docs/runbook.md#nodetallynodeunhealthy

      - alert: NodetallyNodeDegraded
        expr: |
          nodetally_node_health{health="degraded"} == 1
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a fault of its network or a site check, or is off its baseline"
          runbook_url: docs/runbook.md#nodetallynodedegraded

      - alert: NodetallySiteCheckUnknown
        expr: |
          nodetally_node_reason{code="check_unknown"}
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The check {{ $labels.subject }} on {{ $labels.instance }} cannot tell"
          runbook_url: docs/runbook.md#nodetallysitecheckunknown

      # By device, since a limit, a reservation or a mask also lowers the totals, on purpose.
      - alert: NodetallyFewerAllocatable
        expr: |
          count by (job, instance) (
            nodetally_device_allocatable == 0
              and on (job, instance, device) device:nodetally_watched:info
              unless on (job, instance, device) nodetally_device_verdict{verdict="unknown"} == 1
              unless on (job, instance, device) nodetally_device_reason{code=~"masked|node_unhealthy"}
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} offers {{ $value }} device(s) fewer than it has"
          runbook_url: docs/runbook.md#nodetallyfewerallocatable

      - alert: NodetallyProbeFailing
        expr: |
          nodetally_probe_up == 0
            unless on (job, instance) nodetally_node_verdict{verdict="faulty"} == 0
            unless on (job, instance, probe) nodetally_probe_state{state=~"paused|stale"}
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot ask {{ $labels.probe }}"
          runbook_url: docs/runbook.md#nodetallyprobefailing

      # Schedulers change nothing while the verdict is unknown, so only a person will end it.
      # A device that is faulty or held hides another's doubt from the node's verdict.
      - alert: NodetallyVerdictUnknown
        expr: |
          count by (job, instance) (
            nodetally_node_verdict{verdict="unknown"} == 1
              or nodetally_device_verdict{verdict="unknown"} == 1
          )
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nodetally cannot tell whether {{ $labels.instance }} can take work"
          runbook_url: docs/runbook.md#nodetallyverdictunknown

      - alert: NodetallyDataStale
        expr: |
          nodetally_probe_state{state="stale"}
            unless on (job, instance) nodetally_node_cordoned == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no fresh data from {{ $labels.probe }}"
          runbook_url: docs/runbook.md#nodetallydatastale

      - alert: NodetallyDown
        expr: |
          up{job="nodetally"} == 0
            unless on (job, instance) last_over_time(nodetally_node_cordoned[1d]) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "nodetally on {{ $labels.instance }} does not answer"
          runbook_url: docs/runbook.md#nodetallydown

      # An Xid that is old, or that its line calls non-fatal, leaves the device on offer.
      - alert: NodetallyFatalXid
        expr: |
          nodetally_device_reason{code=~"xid_(46|48|62|64|79|95|110|119|120|136|140|143|151|155|156|158)|xid_(14[4-9]|150)"}
            and on (job, instance, device) nodetally_device_health{health=~"unhealthy|missing"} == 1
            and on (job, instance, device) device:nodetally_watched:info
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} raised {{ $labels.code }}"
          runbook_url: docs/runbook.md#nodetallyfatalxid

      - alert: NodetallyRepeatFaults
        expr: |
          nodetally_device_recent_faults
            and on (job, instance, device) nodetally_device_reason{code="repeat_faults"}
            unless on (job, instance, device) nodetally_device_reason{code=~"cordoned|paused|excluded"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has failed {{ $value }} times in 30 days"
          runbook_url: docs/runbook.md#nodetallyrepeatfaults

      # A thousand corrected errors an hour is a starting point, not a vendor's figure.
      - alert: NodetallyEccGrowth
        expr: |
          (
            increase(nodetally_device_ecc_uncorrected_errors_total[1h]) > 0
              or increase(nodetally_device_ecc_corrected_errors_total[1h]) > 1000
          )
            unless on (job, instance, device) nodetally_device_reason{code=~"cordoned|paused|excluded"}
        labels: {severity: warning}
        annotations:
          summary: "Memory errors are growing on {{ $labels.device }} of {{ $labels.instance }}"
          runbook_url: docs/runbook.md#nodetallyeccgrowth

      - alert: NodetallyThermalSlowdown
        expr: |
          nodetally_device_reason{code="thermal_slowdown"}
            and on (job, instance, device) device:nodetally_watched:info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Heat is slowing {{ $labels.device }} on {{ $labels.instance }}"
          runbook_url: docs/runbook.md#nodetallythermalslowdown

      # Heat and repeated faults have alerts of their own.
      - alert: NodetallyDeviceDegraded
        expr: |
          nodetally_device_health{health="degraded"} == 1
            and on (job, instance, device) device:nodetally_watched:info
            unless on (job, instance, device) nodetally_device_reason{code=~"thermal_slowdown|repeat_faults"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has been degraded for half an hour"
          runbook_url: docs/runbook.md#nodetallydevicedegraded

      - alert: NodetallyMemoryHeldWhileIdle
        expr: |
          device:nodetally_memory_used:ratio > 0.1
            and on (job, instance, device) nodetally_device_utilization_ratio < 0.01
            and on (job, instance, device) device:nodetally_watched:info
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} holds memory and does nothing"
          runbook_url: docs/runbook.md#nodetallymemoryheldwhileidle

  # Who used what. These are empty unless `processes` is set.
  - name: nodetally-workloads
    rules:
      - record: workload:nodetally_gpu_hours:increase1d
        expr: |
          sum by (kind, workload, user, namespace, pod) (
            increase(nodetally_workload_held_seconds_total[1d])
          ) / 3600
      # The devices that a workload holds now, and has kept under 1% busy for half an hour.
      - record: workload:nodetally_idle_gpus:rate5m
        expr: |
          sum by (kind, workload, user, namespace, pod) (
            rate(nodetally_workload_held_seconds_total[5m]) > 0
              and nodetally_workload_held_seconds_total offset 30m
              and rate(nodetally_workload_busy_seconds_total[30m])
                < 0.01 * rate(nodetally_workload_held_seconds_total[30m])
          )
