# For `promtool test rules`. A sample a minute. In each case the jobs that are not expected to fire must stay quiet.
rule_files: [../../charts/steadystep/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="hung"}', values: 0+10x10 100x30}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="hung", phase="Running"}', values: 1x40}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="training"}', values: 0+1x40}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="training", phase="Running"}', values: 1x40}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="recreate"}', values: 0x40}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="recreate", phase="Running"}', values: 1x40}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="just-resumed"}', values: 50x40}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="just-resumed", phase="Running"}', values: 0x30 1x9}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="below-the-loop"}', values: 100x40}
      - {series: 'steadystep_job_total_steps{namespace="ml", trainingjob="below-the-loop"}', values: 100x40}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="below-the-loop", phase="Running"}', values: 1x40}
    alert_rule_test:
      - {alertname: SteadystepJobStalled, eval_time: 28m, exp_alerts: []}
      - alertname: SteadystepJobStalled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: hung}
            exp_annotations:
              summary: ml/hung has finished no step for 20 minutes.
              description: "Run: steadystep logs hung -n ml"

  - name: waiting, through a change of leader
    interval: 1m
    input_series:
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="big", phase="Pending", pod="a"}', values: 1x30 stale}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="big", phase="Pending", pod="b"}', values: _x30 1x40}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="started", phase="Pending"}', values: 1x50 0x20}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="paused", phase="Suspended"}', values: 1x70}
    alert_rule_test:
      - {alertname: SteadystepJobWaitingLong, eval_time: 59m, exp_alerts: []}
      - alertname: SteadystepJobWaitingLong
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: big}
            exp_annotations:
              summary: ml/big has waited an hour to train.
              description: "Run: steadystep status big -n ml"

  - name: restarting
    interval: 1m
    input_series:
      - {series: 'steadystep_job_failures_total{namespace="ml", trainingjob="raises"}', values: 0x30 1 2 3x50}
      - {series: 'steadystep_job_resizes_total{namespace="ml", trainingjob="flaky", cause="failure"}', values: 0x30 2 4 6x50}
      - {series: 'steadystep_job_failures_total{namespace="ml", trainingjob="twice"}', values: 0x30 1 2x50}
      - {series: 'steadystep_job_resizes_total{namespace="ml", trainingjob="twice", cause="failure"}', values: 0x30 2 4x50}
      - {series: 'steadystep_job_resizes_total{namespace="ml", trainingjob="elastic", cause="scale"}', values: 0+1x80}
      - {series: 'steadystep_job_failures_total{namespace="ml", trainingjob="failed"}', values: 0x30 3 7x50}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="failed", phase="Failed"}', values: 0x31 1x50}
      - {series: 'steadystep_job_failures_total{namespace="ml", trainingjob="deleted"}', values: 0x30 1 2 3 stale}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="deleted", phase="Running"}', values: 1x33 stale}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="raises", phase="Running"}', values: 1x80}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="flaky", phase="Running"}', values: 1x80}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="twice", phase="Running"}', values: 1x80}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="elastic", phase="Running"}', values: 1x80}
    alert_rule_test:
      - alertname: SteadystepJobRestartingOften
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: raises}
            exp_annotations:
              summary: ml/raises has lost workers three times in 30 minutes.
              description: "Run: steadystep status raises -n ml"
          - exp_labels: {severity: warning, namespace: ml, trainingjob: flaky}
            exp_annotations:
              summary: ml/flaky has lost workers three times in 30 minutes.
              description: "Run: steadystep status flaky -n ml"
      - {alertname: SteadystepJobRestartingOften, eval_time: 70m, exp_alerts: []}

  - name: checkpoints
    interval: 1m
    input_series:
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="by-steps"}', values: 0+60x60}
      - {series: 'steadystep_job_last_checkpoint_step{namespace="ml", trainingjob="by-steps"}', values: _x10 600x50}
      - {series: 'steadystep_job_checkpoint_interval_steps{namespace="ml", trainingjob="by-steps"}', values: 600x60}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="by-steps", phase="Running"}', values: 1x60}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="never"}', values: 0+60x60}
      - {series: 'steadystep_job_checkpoint_interval_seconds{namespace="ml", trainingjob="never"}', values: 600x60}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="never", phase="Running"}', values: 1x60}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="on-time"}', values: 600+60x60}
      - {series: 'steadystep_job_last_checkpoint_step{namespace="ml", trainingjob="on-time"}', values: 0+60x60}
      - {series: 'steadystep_job_checkpoint_interval_seconds{namespace="ml", trainingjob="on-time"}', values: 600x60}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="on-time", phase="Running"}', values: 1x60}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="hung"}', values: 0+60x9 540x50}
      - {series: 'steadystep_job_checkpoint_interval_seconds{namespace="ml", trainingjob="hung"}', values: 600x60}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="hung", phase="Running"}', values: 1x60}
      - {series: 'steadystep_job_step{namespace="ml", trainingjob="recreate"}', values: 0x60}
      - {series: 'steadystep_job_checkpoint_interval_seconds{namespace="ml", trainingjob="recreate"}', values: 600x60}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="recreate", phase="Running"}', values: 1x60}
    alert_rule_test:
      - {alertname: SteadystepJobCheckpointOverdue, eval_time: 30m, exp_alerts: []}
      - alertname: SteadystepJobCheckpointOverdue
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: by-steps}
            exp_annotations:
              summary: ml/by-steps has missed three checkpoints in a row.
              description: "Run: steadystep status by-steps -n ml"
          - exp_labels: {severity: warning, namespace: ml, trainingjob: never}
            exp_annotations:
              summary: ml/never has missed three checkpoints in a row.
              description: "Run: steadystep status never -n ml"

  - name: drift
    interval: 1m
    input_series:
      - {series: 'steadystep_job_schedule_drift{namespace="ml", trainingjob="off"}', values: 0x4 1x10}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="off", phase="Succeeded"}', values: 0x9 1x5}
      - {series: 'steadystep_job_schedule_drift{namespace="ml", trainingjob="on-plan"}', values: 0x15}
    alert_rule_test:
      - alertname: SteadystepJobScheduleDrift
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: "off"}
            exp_annotations:
              summary: ml/off is not training as it was planned to.
              description: "Run: steadystep status off -n ml"
      - {alertname: SteadystepJobScheduleDrift, eval_time: 12m, exp_alerts: []}

  - name: steps that are not finite
    interval: 1m
    input_series:
      - {series: 'steadystep_job_non_finite_steps_total{namespace="ml", trainingjob="diverging"}', values: 0x30 1 2 3x40}
      - {series: 'steadystep_job_non_finite_steps_total{namespace="ml", trainingjob="once"}', values: 0x30 1x42}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="diverging", phase="Running"}', values: 1x72}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="once", phase="Running"}', values: 1x72}
      - {series: 'steadystep_job_non_finite_steps_total{namespace="ml", trainingjob="failed"}', values: 0x30 10x42}
      - {series: 'steadystep_job_phase{namespace="ml", trainingjob="failed", phase="Failed"}', values: 0x30 1x42}
    alert_rule_test:
      - alertname: SteadystepJobSkippingSteps
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, trainingjob: diverging}
            exp_annotations:
              summary: ml/diverging has skipped three non-finite steps in 30 minutes.
              description: "Run: steadystep status diverging -n ml"
      - {alertname: SteadystepJobSkippingSteps, eval_time: 70m, exp_alerts: []}

  - name: a standby takes over, loses the Lease, and is then gone too
    interval: 1m
    input_series:
      - {series: 'steadystep_operator_leader{pod="a"}', values: 1x4 stale}
      - {series: 'steadystep_operator_leader{pod="b"}', values: 0x6 1x8 0x10 stale}
    alert_rule_test:
      - {alertname: SteadystepOperatorDown, eval_time: 6m, exp_alerts: []}
      - {alertname: SteadystepOperatorDown, eval_time: 15m, exp_alerts: []}
      - alertname: SteadystepOperatorDown
        eval_time: 23m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica of the Steadystep operator has been acting for five minutes.
              description: Whole groups train on, but no job starts, resizes or recovers. Look at the operator's pods.
      - {alertname: SteadystepOperatorDown, eval_time: 40m, exp_alerts: *down}
