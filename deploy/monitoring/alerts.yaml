# Prometheus rules, for a job named `pulsecast` that scrapes each node's --http port.
groups:
  - name: pulsecast
    rules:
      - alert: PulsecastWorkersLost
        expr: pulsecast_workers_lost > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers have gone silent; `pulsecast status` on {{ $labels.instance }} names them."
      - alert: PulsecastWorkersBehind
        expr: pulsecast_workers_behind > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers do not serve the newest version; `pulsecast status` on {{ $labels.instance }} says why."
      - alert: PulsecastEngineFailed
        expr: pulsecast_engines_failed > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An engine of {{ $labels.instance }} is down, or paused after a failed load."
      - alert: PulsecastPublisherSilent
        expr: pulsecast_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hears no heartbeat, and serves the last version that it got."
      - alert: PulsecastServingAbandonedVersion
        expr: pulsecast_abandoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The run has gone back from the version that {{ $labels.instance }} has."
      - alert: PulsecastMirrorFailing
        expr: pulsecast_mirror_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its mirror."
      - alert: PulsecastNodeDown
        expr: up{job="pulsecast"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
