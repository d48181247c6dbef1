# For Alertmanager, with rules.yml: one fault, one page. Add these inhibit rules to your own
# settings, or use the file whole and give its receiver somewhere to send.
route:
  receiver: operators
  group_by: [job, alertname]

receivers:
  - name: operators

inhibit_rules:
  # The Xid says more than that the device is unhealthy.
  - source_matchers: [alertname = NodetallyFatalXid]
    target_matchers: [alertname = NodetallyDeviceUnhealthy]
    equal: [job, instance, device]

  - source_matchers: ['alertname =~ "Nodetally(FatalXid|DeviceUnhealthy)"']
    target_matchers: ['alertname =~ "Nodetally(EccGrowth|ThermalSlowdown|MemoryHeldWhileIdle)"']
    equal: [job, instance, device]

  # The count of devices is news only where no alert names the cause.
  - source_matchers:
      - 'alertname =~ "Nodetally(FatalXid|DeviceUnhealthy|NodeUnhealthy|ProbeFailing|DataStale)"'
    target_matchers: [alertname = NodetallyFewerAllocatable]
    equal: [job, instance]

  # Stale data is one cause of an unknown verdict, and says more.
  - source_matchers: [alertname = NodetallyDataStale]
    target_matchers: [alertname = NodetallyVerdictUnknown]
    equal: [job, instance]

  - source_matchers: [alertname = NodetallyFleetOutage]
    target_matchers:
      - 'alertname =~ "Nodetally(FatalXid|DeviceUnhealthy|NodeUnhealthy|ProbeFailing|DataStale|Down|FewerAllocatable)"'
    equal: [job]
