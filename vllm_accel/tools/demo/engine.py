"""An engine for the demo's model, which streams its answers and counts as it goes."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_accel.tools import demo, engines, workload
from vllm_accel.tools.prompts import Prompt

MAX_MODEL_LEN = 4096


@dataclass(frozen=True)
class Tally:
    tokens: int = 0
    seconds: float = 0.0
    accepted: Counter[int] = field(default_factory=Counter)
    """How many steps accepted no draft token, one, two and so on."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.tokens + other.tokens, self.seconds + other.seconds, self.accepted + other.accepted
        )

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def acceptance(self, positions: int) -> list[float]:
        """For each position of a draft, the share of steps that accepted it."""
        return [
            sum(steps for count, steps in self.accepted.items() if count > position)
            / max(self.accepted.total(), 1)
            for position in range(positions)
        ]


class Engine:
    def __init__(
        self, speculative_tokens: int, flags: Sequence[str] = (), ngram: bool = False
    ) -> None:
        # Without prefix caching, a prompt that was a warm-up costs what a new one does.
        ours = [f"--max-model-len={MAX_MODEL_LEN}", "--no-enable-prefix-caching"]
        arguments = engines.arguments(demo.TARGET, [*ours, *flags])
        arguments.speculative_config = None
        if speculative_tokens:
            config = demo.NGRAM if ngram else engines.speculative(arguments, str(demo.DRAFT))
            arguments.speculative_config = config | {"num_speculative_tokens": speculative_tokens}
        self._engine = engines.start(arguments)
        self._tokenizer = self._engine.get_tokenizer()

    def device(self) -> Iterator[str]:
        from vllm.platforms import current_platform

        yield current_platform.get_device_name()

    def chat(self, prompt: Prompt, max_tokens: int) -> Iterator[str | Tally]:
        """The answer's text, piece by piece, and then its tally."""
        room = self._engine.model_config.max_model_len - 1
        prompts = workload.tokenize([prompt], self._tokenizer, room)
        shown = ""
        for item in self._generate(prompts, max_tokens, ignore_eos=False):
            if isinstance(item, Tally):
                yield item
                continue
            # A character can span tokens, and is held back until it is whole.
            text = self._tokenizer.decode(item, skip_special_tokens=True).rstrip("\ufffd")
            yield text[len(shown) :]
            shown = text

    def time(
        self, prompts: Sequence[list[int]], new_tokens: int, whole: bool = True
    ) -> Iterator[Tally]:
        """All in one batch. With `whole`, each prompt gets exactly that many tokens."""
        *_, tally = self._generate(prompts, new_tokens, ignore_eos=whole)
        assert isinstance(tally, Tally)
        yield tally

    def _generate(
        self, prompts: Sequence[list[int]], max_tokens: int, ignore_eos: bool
    ) -> Iterator[list[int] | Tally]:
        lengths: Counter[str] = Counter()
        accepted: Counter[int] = Counter()
        start = time.perf_counter()
        with engines.running(self._engine, prompts, max_tokens, ignore_eos=ignore_eos):
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    tokens, before = output.outputs[0].token_ids, lengths[output.request_id]
                    # A first step has no draft, and a last one may be cut short.
                    if before and not output.finished:
                        accepted[len(tokens) - before - 1] += 1
                    lengths[output.request_id] = len(tokens)
                    yield list(tokens)
        yield Tally(lengths.total(), time.perf_counter() - start, accepted)
