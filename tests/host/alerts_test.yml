# For `promtool test rules`. Box "well" must never alert; every rule must fire for box "ill" and none too early.
rule_files: [../../host/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rtpart",instance="well"}', values: 1x70}
      - {series: 'rtpart_generation{instance="well"}', values: 1x70}
      - {series: 'rtpart_audit_ok{instance="well"}', values: 0x10 1 0 1x57}
      - {series: 'rtpart_audit_findings{instance="well",code="reboot-pending",severity="error"}', values: 1x10 stale}
      - {series: 'rtpart_audit_age_seconds{instance="well"}', values: 30x70}
      - {series: 'rtpart_setting_failing{instance="well"}', values: 0 1 0x68}
      - {series: 'rtpart_ptp_locked{instance="well"}', values: 0 1x69}
      - {series: 'rtpart_reboot_pending{instance="well"}', values: 1x10 0x59}
      - {series: 'rtpart_vm_running{instance="well",vm="plc",role="realtime"}', values: 1x70}
      - {series: 'rtpart_vm_running{instance="well",vm="hmi",role="best-effort"}', values: 0x70}
      - {series: 'rtpart_agent_up{instance="well",vm="plc"}', values: 0 1x69}
      - {series: 'rtpart_loop_cycles_total{instance="well"}', values: 0+100x40 5+100x29}
      - {series: 'rtpart_loop_missed_total{instance="well"}', values: 0x70}
      # An old miss and one failed scrape. It must not alert again five minutes after the gap.
      - {series: 'rtpart_loop_missed_total{instance="rescraped"}', values: 3x60 stale 3x9}
      - {series: 'rtpart_loop_wakeup_max_seconds{instance="well"}', values: 3x70}
      - {series: 'rtpart_loop_execution_max_seconds{instance="well"}', values: 4x70}
      - {series: 'rtpart_loop_deadline_seconds{instance="well"}', values: 10x70}

      - {series: 'up{job="rtpart",instance="ill"}', values: 0x70}
      - {series: 'rtpart_audit_ok{instance="ill"}', values: 0x70}
      - {series: 'rtpart_audit_findings{instance="ill",code="reboot-pending",severity="error"}', values: 1x70}
      - {series: 'rtpart_audit_findings{instance="ill",code="drift",severity="error"}', values: 1x70}
      - {series: 'rtpart_audit_age_seconds{instance="ill"}', values: 0+60x70}
      - {series: 'rtpart_setting_failing{instance="ill"}', values: 1x70}
      - {series: 'rtpart_ptp_locked{instance="ill"}', values: 0x70}
      - {series: 'rtpart_reboot_pending{instance="ill"}', values: 1x70}
      - {series: 'rtpart_vm_running{instance="ill",vm="plc",role="realtime"}', values: 1x70}
      - {series: 'rtpart_vm_running{instance="ill",vm="drive",role="realtime"}', values: 0x70}
      - {series: 'rtpart_agent_up{instance="ill",vm="plc"}', values: 0x70}
      - {series: 'rtpart_agent_up{instance="ill",vm="drive"}', values: 0x70}
      - {series: 'rtpart_loop_cycles_total{instance="ill"}', values: 9x70}
      - {series: 'rtpart_loop_missed_total{instance="ill",loop="0"}', values: 0x63 1x6}
      - {series: 'rtpart_loop_missed_total{instance="ill",loop="1"}', values: _x63 2x6}
      - {series: 'rtpart_loop_wakeup_max_seconds{instance="ill"}', values: 5x70}
      - {series: 'rtpart_loop_execution_max_seconds{instance="ill"}', values: 4x70}
      - {series: 'rtpart_loop_deadline_seconds{instance="ill"}', values: 10x70}
    promql_expr_test:
      - expr: count_over_time(ALERTS{instance="well",alertstate="firing"}[70m])
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 66m
        exp_samples:
          - {labels: '{alertname="RtpartMonitorDown"}', value: 1}
          - {labels: '{alertname="RtpartDeadlineMissed"}', value: 2}
          - {labels: '{alertname="RtpartLoopStopped"}', value: 1}
          - {labels: '{alertname="RtpartMarginLow"}', value: 1}
          - {labels: '{alertname="RtpartRealtimeVmDown"}', value: 1}
          - {labels: '{alertname="RtpartAgentSilent"}', value: 1}
          - {labels: '{alertname="RtpartAuditFailing"}', value: 1}
          - {labels: '{alertname="RtpartDrift"}', value: 1}
          - {labels: '{alertname="RtpartAuditStuck"}', value: 1}
          - {labels: '{alertname="RtpartRebootPending"}', value: 1}
          - {labels: '{alertname="RtpartClockNotLocked"}', value: 1}
