# Prometheus alert rules for servers that run vllm-accel. docs/operations.md explains them.
groups:
  - name: vllm-accel
    rules:
      - alert: VllmDraftCollapsed
        expr: vllm:accel_draft_verdict{verdict="collapsed"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} accepts next to none of its draft's tokens."
          description: The server's log names the likely causes. Run `vllm-accel calibrate`.

      - alert: VllmDraftUnderBreakEven
        expr: vllm:accel_draft_verdict{verdict="under_break_even"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Speculation slows {{ $labels.instance }} down."
          description: The server's log says whether the load or the draft is the cause.

      - alert: VllmSpeculationCostsThroughput
        expr: vllm:accel_speed_up < 0.8
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} decodes at {{ $value | humanizePercentage }} of its speed without a draft."
          description: Set VLLM_ACCEL_DRAFT_LENGTH=auto, or serve without the draft.

      - alert: VllmDraftUnused
        # Drafting nothing is right under a heavy load, so only a light one counts.
        expr: >
          sum without (draft_length, graph) (rate(vllm:accel_decode_steps_total{draft_length="0"}[10m]))
          / sum without (draft_length, graph) (rate(vllm:accel_decode_steps_total[10m]))
          > 0.9
          and max_over_time(vllm:num_requests_running[10m]) <= 2
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} drafts next to nothing, even under a light load."
          description: Speculation does not help this traffic. Compare methods with `vllm-accel tune`.

      - alert: VllmStepsOutsideGraphs
        expr: >
          sum without (draft_length, graph) (rate(vllm:accel_decode_steps_total{graph="outside"}[10m]))
          / sum without (draft_length, graph) (rate(vllm:accel_decode_steps_total[10m]))
          > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} runs {{ $value | humanizePercentage }} of its decode steps outside the graphs."
          description: They can be several times slower. `vllm-accel check` names the largest batch with a graph.

      - alert: VllmReplicaAcceptsLess
        # By first tokens, because the acceptance length also depends on the draft length in use.
        expr: >
          vllm_accel:first_tokens_accepted:ratio
          < on (job, model_name) group_left
          0.85 * quantile by (job, model_name) (0.5, vllm_accel:first_tokens_accepted:ratio)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} accepts 15% less than the median replica."
          description: Compare its vllm:accel_plan_info and its traffic with the others'.

      - alert: VllmReplicaHasOddPlan
        # A plan that fewer replicas follow than follow another. The delay lets a rollout end.
        expr: >
          vllm:accel_plan_info
          and on (job, model_name, method, draft_length, aux_layers, target_backend,
                  draft_backend, patches, lookup, draft_window, tuned, device, vllm)
          (
            vllm_accel:plan_replicas:count
            < on (job, model_name, device) group_left
            max by (job, model_name, device) (vllm_accel:plan_replicas:count)
          )
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} follows another plan than most replicas on its card."
          description: Its labels show the difference. `vllm-accel results` explains tuned="no".

      - record: vllm_accel:first_tokens_accepted:ratio
        expr: >
          rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[10m])
          / ignoring (position) (rate(vllm:spec_decode_num_drafts_total[10m]) > 0)

      - record: vllm_accel:plan_replicas:count
        expr: >
          count by (job, model_name, method, draft_length, aux_layers, target_backend,
                    draft_backend, patches, lookup, draft_window, tuned, device, vllm)
          (vllm:accel_plan_info)
