"""The values that may be printed. Any other value of a variable, flag or JSON member may be secret.

A value is harmless if its name says what it holds, and it looks like such a thing.
"""

import re

_SWITCH = r"|true|false|yes|no|on|off|none|null|auto|-?\d(\.\d{1,2})?"
_NUMBERS = r"-?\d[\d.,:|-]*(e-?\d+)?([kmgt]i?b?)?"
_SHORT_FLAGS = "tp|dp[lnpr]?|pp|[dp]cp|asc|n|r"
_IDENTIFIER = r"(?!.*://)[\w./,:+*~-]+"


def _ending_in(nouns: str) -> str:
    return rf"(.+_)?({'|'.join(nouns.split())})"


_QUANTITIES = _ending_in("""
    size sizes buffsize len length count depth width window factor threshold budgets? theta rate
    ratio utilization timeout interval seconds s ms bytes kb mb gb space port ports rank threads
    layers experts steps iterations partition (token|device|layer)_ids (spec|corpus)_tokens
    embeddings pixels fps temperature top_[kp] penalty nnodes nodes cpus bind unit
    sample margin reqs size_local rounds step weight buckets watermark
""")
_CHOICES = _ending_in("""
    mode backend method dtype type format layout level policy strategy schedule precision impl algo
    algorithm effort parser plugins? connector role cls device devices ops quantization quant
    arch architectures? revision version ifname hca host hostname ip addr address dir path file
    subfolder keyfile certfile ca_certs alloc_conf platform patches layers transport priority
    ciphers for_endpoints offload_params location reduction ipc traces metrics runner convert
""")
_NAME_AND_VALUE = (
    (rf"{_QUANTITIES}|(.+_)?(max|min|num)_.+|seed|image|video|audio|{_SHORT_FLAGS}", _NUMBERS),
    (_CHOICES, _IDENTIFIER),
    (
        "middleware|logits_processors|ignore_patterns|allowed_media_domains|"
        "allowed_(methods|headers)|generation_config|lora_target_modules|"
        "(base_model_)?name|engine_id|topic|"
        "publisher|profiler|nccl_debug|omp_(proc_bind|places)|q|dpa|dpb",
        _IDENTIFIER,
    ),
    (_ending_in("dir path file folder root home cache preload uds pythonpath"), r"[/~.].*"),
    (
        "model|spec_model|draft|tokenizer|served_model_name|lora_modules|chat_template|"
        "reasoning_(start|end)_str|allowed_origins|(hf|otlp_traces)_endpoint",
        r".*",
    ),
    ("config", r".*\.ya?ml"),
    (_ending_in("endpoint url tool_server"), r"(\w+://)?[\w.*-]+(:\d+)?/?"),
)
_CONTAINERS = _ending_in("""
    config kwargs options overrides scaling parameters per_prompt modules connectors prefill decode
    image video audio priority sc cc ac
""")


def is_harmless(name: str, value: str) -> bool:
    """Whether `value` may be printed, but for the user, password and query of a URL in it."""
    if re.fullmatch(_SWITCH, value, re.IGNORECASE):
        return True
    return any(
        re.fullmatch(names, _normalised(name)) and re.fullmatch(values, value, re.I | re.DOTALL)
        for names, values in _NAME_AND_VALUE
    )


def holds_settings(name: str) -> bool:
    """Whether the keys of a JSON object of this name are names of settings, and may be printed."""
    return bool(re.fullmatch(_CONTAINERS, _normalised(name)))


def _normalised(name: str) -> str:
    return name.lower().strip("-+").replace("-", "_")
