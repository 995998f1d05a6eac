# Prometheus rules. They expect each part to be scraped as the job berth-PART, as the chart's ServiceMonitor does.
groups:
  - name: berth
    rules:
      - alert: BerthDown
        expr: max by (job) (up{job=~"berth-.+"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} can be scraped.
          description: Run `berth doctor`, and read the pods' events and logs.
      - alert: BerthNoLeader
        expr: max by (job) (leader_election_master_status{job=~"berth-.+"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} holds its Lease.
          description: Run `berth doctor`, which checks the Lease and the permission to update it.
      - alert: BerthWatchesFailing
        expr: sum by (job, resource) (rate(berth_informer_faults_total{job=~"berth-.+"}[10m])) > 0.02
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps failing to watch {{ $labels.resource }}."
          description: Its log has the API server's answer. `berth doctor` checks its permissions.
      - alert: BerthObjectsSetAside
        # A counter's first sample has no increase, so the second half catches a series that has just appeared.
        expr: |
          sum by (job, kind) (increase(berth_objects_set_aside_total[30m])) > 0
            or sum by (job, kind) (berth_objects_set_aside_total unless berth_objects_set_aside_total offset 30m) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} could not handle a {{ $labels.kind }}, and is working without it."
          description: "`kubectl get events -A --field-selector reason=SetAside` and its log name the object and the cause."
      - alert: BerthWebhookCertificateExpiring
        expr: (berth_webhook_certificate_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The webhook certificate of {{ $labels.job }} expires within 14 days.
          description: Berth renews its own certificates months ahead. Either it cannot write the Secret, or you supplied this one.
      - alert: BerthWebhookFailing
        expr: sum by (job) (increase(berth_webhook_faults_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook of {{ $labels.job }} admitted objects unchanged after a fault.
          description: Its log has each fault.
      - alert: BerthSchedulerErrors
        expr: |
          sum(rate(scheduler_schedule_attempts_total{job="berth-scheduler", result="error"}[5m]))
            / sum(rate(scheduler_schedule_attempts_total{job="berth-scheduler"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of scheduling attempts end in an error.
          description: The pods' FailedScheduling events say why.
      - alert: BerthGangIncomplete
        expr: sum(berth_gangs{state="incomplete"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A gang stays partly bound, so its members hold resources that they may be unable to use.
          description: "`kubectl get events -A --field-selector reason=GangIncomplete` and the scheduler's log name the gang."
      - alert: BerthShadowDisagrees
        expr: sum(increase(berth_shadow_decisions_total{result="disagree"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Berth would have answered otherwise than the cluster's scheduler.
          description: Shadow mode's log has both answers. Check that `shadow.config` is the scheduler's own configuration.
      - alert: BerthPodsStayGated
        expr: sum(mto_ppo_pods_gated) > 0 and sum(rate(mto_ppo_ctrl_processed_pods_total[5m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods are gated, and none is being released.
          description: "`berth doctor` lists them, and `berth arch ungate` removes their gate."
      - alert: BerthImagesUnreadable
        expr: sum(rate(mto_ppo_ctrl_failed_image_inspection_total[10m])) > 0 or sum(rate(berth_extender_unread_pods_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Images cannot be read, so pods may land on the wrong architecture.
          description: Try `berth image` on one of them, and check the pull secrets and mirrors.
      - alert: BerthAutoscalerNotScanning
        expr: sum(increase(escalator_run_count{job="berth-autoscaler"}[15m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The autoscaler has finished no scan for 20 minutes.
          description: It skips scans while a watch is down. Its log says which.
      - alert: BerthNodeGroupFailing
        expr: sum by (node_group) (increase(berth_autoscaler_faults_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The autoscaler keeps failing on the group {{ $labels.node_group }}.
          description: The events on its Lease have the cloud's answers.
      - alert: BerthNodesOverdue
        expr: max by (node_group) (berth_autoscaler_overdue_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Machines of the group {{ $labels.node_group }} have not registered as nodes.
          description: Berth does not terminate them. Find out why they did not join, and then do so.
      - alert: BerthWorkerUnreachable
        expr: max by (worker) (berth_dispatcher_worker_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker cluster {{ $labels.worker }} is unreachable.
          description: "`berth dispatcher status` says why."
      - alert: BerthJobsHeld
        expr: sum(berth_dispatcher_jobs{state="Held"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs are held on an unreachable worker.
          description: If the worker is gone for good, `berth dispatcher declare-dead` lets them move.
      - alert: BerthExtenderErrors
        expr: sum(rate(berth_extender_requests_total{status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The extender fails calls, and kube-scheduler goes on without it.
          description: Its log has the cause.
      - alert: BerthPatcherStuck
        expr: max(berth_patcher_stuck) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The patcher cannot bring every kube-scheduler to the desired configuration.
          description: "`berth patcher status` names the node and the cause."
