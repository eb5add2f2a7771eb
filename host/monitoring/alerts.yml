# Prometheus rules for `rtpart monitor --serve`. RtpartMonitorDown expects the scrape job to be named rtpart.
groups:
  - name: rtpart
    rules:
      - alert: RtpartMonitorDown
        expr: up{job="rtpart"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no metrics"
          fix: journalctl -u rtpart-monitor

      # The second half finds misses from before the first scrape of a loop, which increase() cannot see.
      # It uses last_over_time() because a failed scrape leaves a staleness marker, which empties an instant selector.
      - alert: RtpartDeadlineMissed
        expr: >-
          increase(rtpart_loop_missed_total[5m]) > 0
          or (rtpart_loop_missed_total > 0 unless last_over_time(rtpart_loop_missed_total[1d] offset 5m))
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} missed a deadline"
          fix: rtpart audit

      - alert: RtpartLoopStopped
        expr: increase(rtpart_loop_cycles_total[2m]) == 0
        labels: {severity: critical}
        annotations:
          summary: "A loop of {{ $labels.vm }} on {{ $labels.instance }} runs no cycles"
          fix: rtpart status

      - alert: RtpartMarginLow
        expr: rtpart_loop_wakeup_max_seconds + rtpart_loop_execution_max_seconds > 0.8 * rtpart_loop_deadline_seconds
        labels: {severity: warning}
        annotations:
          summary: "The worst case of {{ $labels.vm }} on {{ $labels.instance }} is beyond 80 % of its deadline"
          fix: rtpart measure

      - alert: RtpartRealtimeVmDown
        expr: rtpart_vm_running{role="realtime"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} is not running"
          fix: rtpart up

      - alert: RtpartAgentSilent
        expr: rtpart_agent_up == 0 and on (instance, vm) rtpart_vm_running == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nothing is heard from {{ $labels.vm }} on {{ $labels.instance }}"
          fix: rtpart status

      # A pending reboot alone fails an audit too, and has its own alert.
      - alert: RtpartAuditFailing
        expr: >-
          rtpart_audit_ok == 0 unless on (instance) (
            rtpart_audit_findings{code="reboot-pending"}
            unless on (instance) rtpart_audit_findings{severity="error", code!="reboot-pending"}
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The audit of {{ $labels.instance }} fails"
          fix: rtpart audit

      - alert: RtpartDrift
        expr: rtpart_setting_failing == 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.key }} is not in force on {{ $labels.instance }}"
          fix: rtpart audit

      - alert: RtpartClockNotLocked
        expr: rtpart_ptp_locked == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The clock {{ $labels.clock }} on {{ $labels.instance }} is not locked"
          fix: rtpart audit

      - alert: RtpartAuditStuck
        expr: rtpart_audit_age_seconds > 600 or (rtpart_generation unless rtpart_audit_age_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No audit of {{ $labels.instance }} has ended lately"
          fix: systemctl status libvirtd

      - alert: RtpartRebootPending
        expr: rtpart_reboot_pending == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A plan on {{ $labels.instance }} awaits a reboot"
          fix: reboot it when its VMs may stop
