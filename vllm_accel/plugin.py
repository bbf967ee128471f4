"""The entry points that vLLM calls. Every vLLM process pays for this module's imports."""

from vllm_accel import settings
from vllm_accel.platforms import resolve


def platform_plugin() -> str | None:
    """Name the platform class to use, or None to leave the choice to others."""
    return resolve.platform_class_name()


def general_plugin() -> None:
    """Run once in each vLLM process, before it builds or uses a config."""
    from vllm import envs

    # vLLM warns about any VLLM_* variable that is not in this table.
    for variable in settings.VARIABLES:
        envs.environment_variables.setdefault(variable.name, variable.text)
    resolve.confirm_platform()
