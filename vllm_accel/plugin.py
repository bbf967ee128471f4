"""The entry points that vLLM calls. Every vLLM process pays for this module's imports."""

from vllm_accel import guard, settings
from vllm_accel.log import get_logger
from vllm_accel.platforms import resolve

logger = get_logger(__name__)


def platform_plugin() -> str | None:
    """Name the platform class to use, or None to leave the choice to others."""
    if settings.MODE.value_or_default() == "off":
        return None
    return guard.attempt(resolve.PART, resolve.platform_class_name)


def general_plugin() -> None:
    """Run once in each vLLM process, before it builds or uses a config."""
    guard.attempt("the checks of its variables and platform", _check)
    if settings.MODE.value() != "off":
        guard.attempt("every patch", _install)


def _check() -> None:
    import vllm.envs

    from vllm_accel import releases
    from vllm_accel.compat.version import vllm_version

    for variable in settings.present():
        vllm.envs.environment_variables.setdefault(variable.name, variable.text)
    if settings.MODE.value() == "off":
        return
    settings.validate()
    resolve.confirm_platform()
    if not releases.is_tested(vllm_version()):
        logger.warning(
            "vllm-accel is untested on vLLM %s, and applies only the patches that fit its code. "
            "To list them, run vllm-accel doctor.",
            vllm_version(),
        )


def _install() -> None:
    from vllm_accel.patching.registry import registry

    only_report = settings.MODE.value() == "report"
    registry().install(settings.DISABLE_PATCHES.value(), only_report)
