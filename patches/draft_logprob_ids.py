import inspect
from types import ModuleType
from typing import Any
from unittest import mock

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Fix, Original, Span, probes, wraps


class DraftLogprobIds(Fix):
    """Answers `logprob_token_ids` in steps that verify a draft, in model runner V2. Without it
    those log probabilities are missing, or are of other tokens.
    """

    module = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.23.0/vllm/v1/worker/gpu/spec_decode"
    releases = Span("0.21", "0.34")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        has_ids = "logprob_token_ids_state" in probes.names_used(module.Sampler.__init__)
        return has_ids and "logprob_token_ids" not in inspect.getsource(module)

    def concerns(self, setup: Setup) -> bool:
        return setup.speculation is not None and setup.runner_v2

    @wraps("RejectionSampler.__call__", "logits", "input_batch")
    def _with_ids(
        self, verify: Original, verifier: Any, logits: Any, batch: Any, *args: Any
    ) -> Any:
        """Let the plain sampler report on the tokens that the rejection sampler has chosen."""
        output, sampler = verify(verifier, logits, batch, *args), verifier.sampler
        if sampler.logprob_token_ids_state.max_num_token_ids(batch.idx_mapping_np):
            steps, sample = batch.expanded_local_pos, sampler.sample
            requests = (steps == 0).cumsum(0) - 1
            # After a rejected token the row holds no token, and vLLM drops its results.
            tokens = output.sampled_token_ids[requests, steps].clamp(0, logits.shape[1] - 1)
            with mock.patch.object(sampler, "sample", lambda *a, **k: (tokens, sample(*a, **k)[1])):
                output.logprobs_tensors = sampler(logits, batch).logprobs_tensors
        return output
