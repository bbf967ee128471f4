"""The entry points that vLLM calls. Every vLLM process pays for this module's imports."""

from vllm_accel import settings
from vllm_accel.log import get_logger
from vllm_accel.platforms import resolve

logger = get_logger(__name__)


def platform_plugin() -> str | None:
    """Name the platform class to use, or None to leave the choice to others."""
    return None if settings.MODE.value_or_default() == "off" else resolve.platform_class_name()


def general_plugin() -> None:
    """Run once in each vLLM process, before it builds or uses a config."""
    import vllm.envs

    for variable in settings.present():
        vllm.envs.environment_variables.setdefault(variable.name, variable.text)
    mode = settings.MODE.value()
    if mode == "off":
        return
    settings.validate()
    resolve.confirm_platform()

    from vllm_accel import releases
    from vllm_accel.patching.registry import registry

    if not releases.is_tested(vllm.__version__):
        logger.warning(
            "vllm-accel is untested on vLLM %s, and applies only the patches that fit its code. "
            "`vllm-accel doctor` lists them.",
            vllm.__version__,
        )
    registry().install(settings.DISABLE_PATCHES.value(), only_report=mode == "report")
