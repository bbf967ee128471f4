"""The methods that propose earlier text, and so have no draft: ngram and suffix decoding."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span
from vllm_accel.findings import Finding, refusal
from vllm_accel.methods.base import Method

# A step in which no request has a draft reads the state of the step before's rejected tokens.
READS_STALE_STATE = Span(fixed="0.35")


@dataclass(frozen=True)
class Ngram(Method):
    proposes: bool = True
    varies_length = True
    # Text that does not repeat itself gives these methods nothing, and that is no fault.
    collapsed_below = 0

    def findings(self, setup: Setup) -> Iterator[Finding]:
        target = setup.target
        has_gdn = target.recurrent and "linear_num_value_heads" in target.text_fields
        if has_gdn and READS_STALE_STATE.may_include(setup.release):
            yield refusal(
                "lookup-corrupts-state",
                f"Before vLLM 0.35, {self.name} corrupts the output of a target with Gated "
                "DeltaNet layers (https://github.com/vllm-project/vllm/issues/39273). Use a "
                'tagged release from 0.35 on, or "method": "mtp".',
            )
