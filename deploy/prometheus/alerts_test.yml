# promtool test rules alerts_test.yml
# A series has a value for each minute from 0: `5x9` is ten fives, and `0+2x9` is 0, 2, ... 18.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a coordinator that restarts, and later stays away with its embedded lighthouse
    interval: 1m
    input_series:
      - {series: 'regatta_jobs{state="running"}', values: 1x4 stale 1x4 stale}
      - {series: regatta_lighthouse_members, values: 2x4 stale 2x4 stale}
      - {series: 'regatta_worker_ready{worker="a"}', values: 1x4 0 1x4 0x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: RegattaCoordinatorDown}
      - {eval_time: 12m, alertname: RegattaCoordinatorDown}
      - eval_time: 13m
        alertname: RegattaCoordinatorDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No coordinator can be scraped."}
      - {eval_time: 25m, alertname: RegattaLighthouseDown}
      - {eval_time: 25m, alertname: RegattaWorkerNotReady}

  - name: a lighthouse that goes away
    interval: 1m
    input_series:
      - {series: 'regatta_jobs{state="running"}', values: 1x20}
      - {series: regatta_lighthouse_members, values: 0x4 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: RegattaLighthouseDown}
      - eval_time: 7m
        alertname: RegattaLighthouseDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No lighthouse can be scraped."}
      - {eval_time: 20m, alertname: RegattaCoordinatorDown}

  - name: a target of ours, and one of someone else's
    interval: 1m
    input_series:
      - {series: 'up{job="regatta-worker", instance="a:29531"}', values: 0x20}
      - {series: 'up{job="regatta-worker", instance="b:29531"}', values: 1x20}
      - {series: 'up{job="node", instance="a:9100"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: RegattaTargetDown}
      - eval_time: 10m
        alertname: RegattaTargetDown
        exp_alerts:
          - exp_labels: {severity: warning, job: regatta-worker, instance: "a:29531"}
            exp_annotations: {summary: "a:29531 cannot be scraped."}

  - name: a disk that fills
    interval: 1m
    input_series:
      - {series: regatta_state_disk_free_bytes, values: 11x9 8x9}
      - {series: regatta_state_disk_size_bytes, values: 100x19}
    alert_rule_test:
      - {eval_time: 14m, alertname: RegattaDiskLow}
      - eval_time: 15m
        alertname: RegattaDiskLow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The state folder's disk has 8% left."}

  - name: a long queue, with idle workers and without
    interval: 1m
    input_series:
      - {series: 'regatta_queue_oldest_seconds{instance="idle"}', values: 0+60x90}
      - {series: 'regatta_workers{instance="idle", state="idle"}', values: 2x90}
      - {series: 'regatta_queue_oldest_seconds{instance="full"}', values: 0+60x90}
      - {series: 'regatta_workers{instance="full", state="idle"}', values: 0x90}
      - {series: 'regatta_workers{instance="full", state="busy"}', values: 2x90}
    alert_rule_test:
      - {eval_time: 75m, alertname: RegattaQueueStuck}
      - eval_time: 76m
        alertname: RegattaQueueStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: idle}
            exp_annotations: {summary: "A job has been queued for over an hour, though workers are idle."}

  - name: certificates with 13 and 15 days left
    interval: 1m
    input_series:
      - {series: 'regatta_certificate_expiry_timestamp_seconds{instance="a"}', values: 1123200x5}
      - {series: 'regatta_certificate_expiry_timestamp_seconds{instance="b"}', values: 1296000x5}
    alert_rule_test:
      - eval_time: 1m
        alertname: RegattaCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The certificate of a has 13 days left."}

  - name: refusals that go on, and a single burst
    interval: 1m
    input_series:
      - {series: 'regatta_auth_refusals_total{instance="a"}', values: 0+1x30}
      - {series: 'regatta_auth_refusals_total{instance="b"}', values: 0x12 50x17}
    alert_rule_test:
      - {eval_time: 15m, alertname: RegattaCallsRefused}
      - eval_time: 16m
        alertname: RegattaCallsRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a keeps refusing someone's token."}

  - name: old failures are kept, one is deleted, and then another job fails
    interval: 1m
    input_series:
      - {series: 'regatta_jobs{state="failed"}', values: 3x4 2x4 3x40}
      - {series: 'regatta_jobs{state="succeeded"}', values: 0+1x50}
    alert_rule_test:
      - {eval_time: 2m, alertname: RegattaJobFailed}
      - {eval_time: 9m, alertname: RegattaJobFailed}
      - eval_time: 10m
        alertname: RegattaJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, state: failed}
            exp_annotations: {summary: "A job has failed in the last 30 minutes."}
      - {eval_time: 41m, alertname: RegattaJobFailed}

  - name: jobs that move, wait, stand still or end
    interval: 1m
    input_series:
      - {series: 'regatta_job_round{job_id="slow"}', values: 0x44 1x44}
      - {series: 'regatta_job_waiting{job_id="slow"}', values: 0x89}
      - {series: 'regatta_job_round{job_id="waits"}', values: 3x89}
      - {series: 'regatta_job_waiting{job_id="waits"}', values: 1x89}
      - {series: 'regatta_job_round{job_id="stuck"}', values: 0x89}
      - {series: 'regatta_job_waiting{job_id="stuck"}', values: 0x20 1x5 0x20 1x5 0x35}
      - {series: 'regatta_job_round{job_id="ends"}', values: 9x57 stale}
      - {series: 'regatta_job_waiting{job_id="ends"}', values: 0x57 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: RegattaJobWaiting}
      - eval_time: 25m
        alertname: RegattaJobWaiting
        exp_alerts:
          - exp_labels: {severity: warning, job_id: waits}
            exp_annotations: {summary: "Job waits has been waiting for 10 minutes."}
      - {eval_time: 59m, alertname: RegattaJobStalled}
      - eval_time: 60m
        alertname: RegattaJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, job_id: stuck}
            exp_annotations: {summary: "Job stuck has committed no round for an hour."}

  - name: an old checkpoint matters only if there is work after it
    interval: 1m
    input_series:
      - {series: 'regatta_job_last_commit_timestamp_seconds{job_id="ahead"}', values: 0+60x90}
      - {series: 'regatta_job_last_checkpoint_timestamp_seconds{job_id="ahead"}', values: 0x90}
      - {series: 'regatta_job_last_commit_timestamp_seconds{job_id="still"}', values: 0x90}
      - {series: 'regatta_job_last_checkpoint_timestamp_seconds{job_id="still"}', values: 0x90}
    alert_rule_test:
      - {eval_time: 75m, alertname: RegattaCheckpointOld}
      - eval_time: 76m
        alertname: RegattaCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, job_id: ahead}
            exp_annotations: {summary: "Job ahead is over an hour ahead of its checkpoint."}

  - name: a quorum that keeps changing, and a large one that forms
    interval: 1m
    input_series:
      - {series: 'regatta_quorum_changes_total{job_id="flaps"}', values: 0+1x40}
      - {series: 'regatta_quorum_changes_total{job_id="forms"}', values: 0+20x5 100x34}
    alert_rule_test:
      - {eval_time: 30m, alertname: RegattaQuorumUnstable}
      - eval_time: 31m
        alertname: RegattaQuorumUnstable
        exp_alerts:
          - exp_labels: {severity: warning, job_id: flaps}
            exp_annotations: {summary: "Workers keep leaving and joining job flaps."}

  - name: an update with NaN, among stale ones
    interval: 1m
    input_series:
      - {series: 'regatta_rejected_updates_total{job_id="a", reason="non_finite"}', values: 0x4 1x25}
      - {series: 'regatta_rejected_updates_total{job_id="a", reason="stale"}', values: 0+1x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: RegattaUpdatesRejected}
      - eval_time: 5m
        alertname: RegattaUpdatesRejected
        exp_alerts:
          - exp_labels: {severity: warning, job_id: a, reason: non_finite}
            exp_annotations: {summary: "Job a has rejected updates: non_finite."}
      - {eval_time: 21m, alertname: RegattaUpdatesRejected}

  - name: a worker that is left out, and one that reconnects
    interval: 1m
    input_series:
      - {series: 'regatta_jobs{state="running"}', values: 1x10}
      - {series: 'regatta_worker_ready{worker="a"}', values: 0x10}
      - {series: 'regatta_worker_ready{worker="b"}', values: 1x2 0x2 1x4}
    alert_rule_test:
      - {eval_time: 4m, alertname: RegattaWorkerNotReady}
      - eval_time: 5m
        alertname: RegattaWorkerNotReady
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations: {summary: "Worker a runs, but the cluster does not count it in."}

  - name: three failed tasks, one, and a restart that resets the count
    interval: 1m
    input_series:
      - {series: 'regatta_worker_task_failures_total{worker="a"}', values: 0x39 1 2 3x40}
      - {series: 'regatta_worker_task_failures_total{worker="b"}', values: 0x39 1x42}
      - {series: 'regatta_worker_task_failures_total{worker="c"}', values: 9x39 0x42}
    alert_rule_test:
      - {eval_time: 41m, alertname: RegattaWorkerFailing}
      - eval_time: 42m
        alertname: RegattaWorkerFailing
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations: {summary: "Worker a keeps failing its tasks."}
      - {eval_time: 75m, alertname: RegattaWorkerFailing}
