groups:
  - name: fewfed
    rules:
      - alert: FewfedUnreachable
        expr: up{job="fewfed"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The metrics cannot be read. `fewfed fleet status` says why, unless the token is wrong.

      - alert: FewfedFleetDown
        expr: fewfed_alerts{kind=~"down|stalled"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The fleet's service is {{ $labels.kind }}. Read the logs in the fleet's folder.

      - alert: FewfedDeviceOffline
        expr: fewfed_device_online == 0 and fewfed_device_joined == 1 and on (instance) fewfed_fleet_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is offline. Check its power and its network."

      - alert: FewfedDeviceNeverJoined
        expr: fewfed_device_joined == 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device }} has never joined. Install its kit."

      - alert: FewfedDeviceFault
        expr: (fewfed_device_faults > 0 or fewfed_device_silent == 1) and fewfed_device_online == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} has a fault. `fewfed fleet status` names it."

      - alert: FewfedDeviceThrottled
        expr: fewfed_device_throttled == 1 and fewfed_device_online == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is throttled. Cool it, and use its own power supply."

      - alert: FewfedPrivacyBudgetLow
        expr: fewfed_device_epsilon_left < fewfed_device_epsilon_spent / 9
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device }} has under a tenth of its privacy budget left."

      - alert: FewfedDrift
        expr: fewfed_alerts{kind="drift"} > 0
        labels: {severity: warning}
        annotations:
          summary: The data has moved away from the model. `fewfed fleet status` says how, and what to do.

      - alert: FewfedNoStatistics
        expr: time() - max by (instance) (fewfed_serving_end_timestamp_seconds) > 7 * 86400
        labels: {severity: info}
        annotations:
          summary: No serving statistics have come for a week, so drift is not watched.

      - alert: FewfedRunFailed
        expr: fewfed_last_run_failed == 1 and on (instance) fewfed_run_in_progress == 0
        labels: {severity: warning}
        annotations:
          summary: The run {{ $labels.run }} did not finish. `fewfed fleet status` says why.

      - alert: FewfedNeedsUpkeep
        expr: fewfed_alerts{kind=~"damaged|certificate"} > 0
        labels: {severity: warning}
        annotations:
          summary: "A file of the fleet needs attention ({{ $labels.kind }}). Run `fewfed fleet status`."
