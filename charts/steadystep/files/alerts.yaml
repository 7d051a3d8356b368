# A plain Prometheus rules file, and the spec of the chart's PrometheusRule.
# `max by` joins the series of one job across a change of leader. A finished job keeps its last values.
groups:
  - name: steadystep
    rules:
      # Step 0 is left out, since a job under Recreate reports no other.
      - alert: SteadystepJobStalled
        expr: |
          max by (namespace, trainingjob) (steadystep_job_step) > 0
          and max by (namespace, trainingjob) (changes(steadystep_job_step[5m])) == 0
          and max by (namespace, trainingjob) (steadystep_job_phase{phase=~"Running|Resizing"}) == 1
          unless max by (namespace, trainingjob) (steadystep_job_step >= steadystep_job_total_steps)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has finished no step for 20 minutes."
          description: "Run: steadystep logs {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      - alert: SteadystepJobWaitingLong
        expr: max by (namespace, trainingjob) (steadystep_job_phase{phase="Pending"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has waited an hour to train."
          description: "Run: steadystep status {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      # A lost pod is two resizes: its going, and its replacement's joining.
      - alert: SteadystepJobRestartingOften
        expr: |
          (
            sum by (namespace, trainingjob) (increase(steadystep_job_failures_total[30m])) >= 3
            or sum by (namespace, trainingjob) (increase(steadystep_job_resizes_total{cause="failure"}[30m])) >= 6
          )
          and max by (namespace, trainingjob) (steadystep_job_phase{phase!~"Succeeded|Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has lost workers three times in 30 minutes."
          description: "Run: steadystep status {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      # An interval in seconds is turned into steps at the job's present pace.
      - alert: SteadystepJobCheckpointOverdue
        expr: |
          max by (namespace, trainingjob) (
            (steadystep_job_step - steadystep_job_last_checkpoint_step or steadystep_job_step)
            > 3 * (
              steadystep_job_checkpoint_interval_steps
              or steadystep_job_checkpoint_interval_seconds * (deriv(steadystep_job_step[10m]) > 0)
            )
          ) > 1
          and max by (namespace, trainingjob) (steadystep_job_phase{phase=~"Running|Resizing"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has missed three checkpoints in a row."
          description: "Run: steadystep status {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      - alert: SteadystepJobScheduleDrift
        expr: |
          max by (namespace, trainingjob) (steadystep_job_schedule_drift) == 1
          unless max by (namespace, trainingjob) (steadystep_job_phase{phase=~"Succeeded|Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} is not training as it was planned to."
          description: "Run: steadystep status {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      # One bad batch is skipped and does no harm. Several are a sign that the run diverges.
      - alert: SteadystepJobSkippingSteps
        expr: |
          sum by (namespace, trainingjob) (increase(steadystep_job_non_finite_steps_total[30m])) >= 3
          and max by (namespace, trainingjob) (steadystep_job_phase{phase!~"Succeeded|Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.trainingjob }} has skipped three non-finite steps in 30 minutes."
          description: "Run: steadystep status {{ $labels.trainingjob }} -n {{ $labels.namespace }}"

      - alert: SteadystepOperatorDown
        expr: absent(steadystep_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the Steadystep operator has been acting for five minutes.
          description: Whole groups train on, but no job starts, resizes or recovers. Look at the operator's pods.
