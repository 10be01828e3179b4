# Each alert has a section in docs/monitoring.md, and tests in alerts_test.yml.
groups:
  - name: regatta-cluster
    rules:
      - alert: RegattaCoordinatorDown
        expr: absent(regatta_jobs)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No coordinator can be scraped."}

      # An embedded lighthouse goes with its coordinator, which has its own alert.
      - alert: RegattaLighthouseDown
        expr: absent(regatta_lighthouse_members) and on () regatta_jobs
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No lighthouse can be scraped."}

      - alert: RegattaTargetDown
        expr: up{job=~".*regatta.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}

      - alert: RegattaDiskLow
        expr: regatta_state_disk_free_bytes / regatta_state_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The state folder's disk has {{ $value | humanizePercentage }} left."}

      - alert: RegattaQueueStuck
        expr: regatta_queue_oldest_seconds > 3600 and ignoring (state) regatta_workers{state="idle"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A job has been queued for over an hour, though workers are idle."}

      - alert: RegattaCertificateExpiring
        expr: (regatta_certificate_expiry_timestamp_seconds - time()) / 86400 < 14
        labels: {severity: warning}
        annotations:
          summary: 'The certificate of {{ $labels.instance }} has {{ printf "%.0f" $value }} days left.'

      - alert: RegattaCallsRefused
        expr: increase(regatta_auth_refusals_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps refusing someone's token."}

  - name: regatta-jobs
    rules:
      - alert: RegattaJobFailed
        expr: regatta_jobs{state="failed"} > min_over_time(regatta_jobs{state="failed"}[30m])
        labels: {severity: warning}
        annotations: {summary: "A job has failed in the last 30 minutes."}

      - alert: RegattaJobWaiting
        expr: regatta_job_waiting == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} has been waiting for 10 minutes."}

      # By the round and not the time of the last commit, which a job lacks in its first round. Short
      # waits do not excuse it, or a job whose workers keep crashing would raise neither alert.
      - alert: RegattaJobStalled
        expr: |
          changes(regatta_job_round[5m]) == 0 and regatta_job_round
            unless min_over_time(regatta_job_waiting[10m]) == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} has committed no round for an hour."}

      - alert: RegattaCheckpointOld
        expr: |
          regatta_job_last_commit_timestamp_seconds
            - regatta_job_last_checkpoint_timestamp_seconds > 3600
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} is over an hour ahead of its checkpoint."}

      - alert: RegattaQuorumUnstable
        expr: increase(regatta_quorum_changes_total[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Workers keep leaving and joining job {{ $labels.job_id }}."}

      # The other reasons are the ordinary traces of a lost worker.
      - alert: RegattaUpdatesRejected
        expr: increase(regatta_rejected_updates_total{reason=~"non_finite|layout|checksum|invalid"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} has rejected updates: {{ $labels.reason }}."}

  - name: regatta-workers
    rules:
      - alert: RegattaWorkerNotReady
        expr: regatta_worker_ready == 0 and on () regatta_jobs
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Worker {{ $labels.worker }} runs, but the cluster does not count it in."}

      - alert: RegattaWorkerFailing
        expr: increase(regatta_worker_task_failures_total[30m]) >= 3
        labels: {severity: warning}
        annotations: {summary: "Worker {{ $labels.worker }} keeps failing its tasks."}
