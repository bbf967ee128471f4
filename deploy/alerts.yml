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
          description: Run `vllm-accel tune` on this traffic, or serve without the draft.

      - alert: VllmReplicaAcceptsLess
        expr: >
          vllm:accel_acceptance_length
          < on (job, model_name) group_left
          0.85 * quantile by (job, model_name) (0.5, vllm:accel_acceptance_length)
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

      - record: vllm_accel:plan_replicas:count
        expr: >
          count by (job, model_name, method, draft_length, aux_layers, target_backend,
                    draft_backend, patches, lookup, draft_window, tuned, device, vllm)
          (vllm:accel_plan_info)
