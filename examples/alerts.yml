# Prometheus alert rules for `cuwake metrics` and `cuwake serve`. docs/metrics.md lists the series.
groups:
  - name: cuwake
    rules:
      - alert: CuwakeProcessLost
        expr: cuwake_state{state="failed"} == 1
        labels: { severity: critical }
        annotations:
          summary: "The driver has lost pid {{ $labels.pid }} of {{ $labels.target }}. Restart it."

      - alert: CuwakeStepStuck
        expr: sum without (state) (cuwake_state{state=~"locked|checkpointing|restoring"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.target }} has been in mid-step for 5 minutes. See `cuwake status`."

      - alert: CuwakeDriverErrors
        expr: sum without (pid) (increase(cuwake_driver_errors_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The driver has failed a step on {{ $labels.target }}."

      - alert: CuwakeRefusals
        expr: sum without (pid) (increase(cuwake_refusals_total[15m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "Commands on {{ $labels.target }} keep being refused. GPU or host memory may be short."

      - alert: CuwakeSlowPath
        expr: sum without (pid) (increase(cuwake_slow_checkpoints_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} takes a slow path. `cuwake status` says why."

      - alert: CuwakeSlowCopy
        # An H100 copies at 25 GB/s or more. Small images never get up to speed.
        expr: >
          cuwake_last_copy_bytes_per_second{step="restore"} < 10e9
          and ignoring (step) sum without (kind) (cuwake_last_image_bytes{kind!="zero"}) > 4e9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} was restored at under 10 GB/s. Run `cuwake doctor`."

      - alert: CuwakeStoreDown
        expr: cuwake_store_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.store }} cannot be listed, so what is parked there may not come back."

      - alert: CuwakeModelDown
        expr: sum without (state) (cuwake_serve_model_state{state=~"down|starting|ending"}) == 1
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} does not come up. /health says why."

      - alert: CuwakeRequestsTurnedAway
        expr: sum without (code) (increase(cuwake_serve_requests_total{code=~"429|502|503"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} keep being turned away."
