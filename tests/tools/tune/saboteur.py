"""A worker extension that makes the target wrong, as a broken kernel would, at one draft length."""

from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vllm_accel.platforms.host.worker import HostWorker

WRONG_AT = 2
_load_model, _logits = HostWorker.load_model, LogitsProcessor.forward


def _load_and_break(worker, **options):
    _load_model(worker, **options)
    if getattr(worker.speculative_config, "num_speculative_tokens", 0) == WRONG_AT:
        LogitsProcessor.forward = lambda *args, **kwargs: -_logits(*args, **kwargs)


HostWorker.load_model = _load_and_break


class Saboteur:
    pass
