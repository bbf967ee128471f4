"""Carries out selection's plan on any platform: checks a config, and answers vLLM for a layer."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_accel import settings
from vllm_accel.log import get_logger
from vllm_accel.platforms import describe, measured, own_backends, wishes
from vllm_accel.platforms.catalog import Device
from vllm_accel.platforms.describe import Query
from vllm_accel.selection.facts import Aiter, Candidate, Engine, Force, Request, Wish
from vllm_accel.selection.ranking import Choice, SelectionError, choose, contenders, plan
from vllm_accel.spec_decode.tuned import Measured

logger = get_logger(__name__)

# Upstream never lists ours, and 0.18 lists ROCM_ATTN only behind a switch.
TIMED_THOUGH_UNLISTED = (*own_backends.TRITON, "ROCM_ATTN")


class Selector(ABC):
    """A subclass supplies one platform's candidates, and upstream's own answer."""

    block_sizes_differ = False
    """Whether the target's backend can rule out some of the draft's."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._measured: Measured | None = None

    @property
    @abstractmethod
    def device(self) -> Device: ...

    @abstractmethod
    def paths(self) -> dict[str, str]:
        """The class path of each backend that has a name on this platform."""

    @abstractmethod
    def candidates(self, query: Query, named: Collection[str]) -> list[Candidate]:
        """Those that upstream would consider, in its order, and those of `named` that exist."""

    @abstractmethod
    def upstream(self, query: Query) -> str:
        """The class path that the platform gives without us."""

    def aiter(self) -> Aiter:
        return Aiter()

    def honoured(self, flag: Any) -> Any:
        """vLLM's flag, or None where this platform ignores its value."""
        return flag

    def examine(self, name: str, query: Query, capability: Any) -> Candidate:
        """A backend that the user named, with its own verdict on the layer."""
        from vllm.utils.import_utils import resolve_obj_by_qualname

        try:
            backend = resolve_obj_by_qualname(self.paths()[name])
            rejections = backend.validate_configuration(
                device_capability=capability, **query.shape._asdict()
            )
        except ImportError as error:
            return Candidate(name, (f"it cannot be imported ({error})",), automatic=False)
        return Candidate(name, tuple(rejections), describe.block_sizes(backend), automatic=False)

    def check(self, config: Any) -> None:
        """Refuse what is certain to fail, before any worker starts."""
        from vllm.config import get_current_vllm_config_or_none, set_current_vllm_config

        model = config.model_config
        # Models copy the config for their parts as they load, which builds it again.
        if model is None or model.is_attention_free or get_current_vllm_config_or_none():
            return
        try:
            for role in self._roles_to_check(config):
                with set_current_vllm_config(config):
                    self._warn(self.choose(config, describe.expected_query(config, role)))
        except SelectionError as error:
            self.refuse(str(error))

    def backend_for(self, flag: Any, shape: Any, heads: int | None) -> str:
        """Answers `Platform.get_attn_backend_cls`."""
        from vllm.config import get_current_vllm_config_or_none

        query = Query(describe.role_being_built(), flag, shape, heads)
        try:
            choice = self.choose(get_current_vllm_config_or_none(), query)
        except SelectionError as error:
            self.refuse(str(error))
            return self.upstream(query)
        self._warn(choice)
        what = f"{choice.backend} for the {query.role}'s {query.layer.kind.value} attention"
        if _only_reporting():
            self.say(logging.INFO, f"Would use {what}: {choice.reason}.")
            return self.upstream(query)
        self.say(logging.INFO, f"Using {what}: {choice.reason}.")
        return self.enact(choice.backend, query)

    def contenders(self, config: Any, draft_length: int) -> dict[str, list[str]]:
        """For `vllm-accel tune`: each backend of the target, with the draft's that fit beside it.

        The first of each is what would be chosen without a measurement. Raises SelectionError.
        """
        from vllm.config import set_current_vllm_config

        engine = self.engine(config)
        engine = replace(engine, eagle3=draft_length > 0, verify_length=draft_length + 1)
        by_name = [name for name in TIMED_THOUGH_UNLISTED if name in self.paths()]
        with set_current_vllm_config(config):
            target, draft = (
                self._request(config, describe.expected_query(config, role), by_name)
                for role in ("target", "draft")
            )
        if not draft_length:
            return {each.name: [] for each in contenders(engine, "target", target)}
        drafts = contenders(engine, "draft", draft)
        drafts = [each for each in drafts if each.automatic] or drafts
        return {
            each.name: [other.name for other in contenders(engine, "draft", draft, [each])]
            for each in contenders(engine, "target", target, drafts)
        }

    def enact(self, backend: str, query: Query) -> str:
        return self.paths()[backend]

    def refuse(self, message: str) -> None:
        if not _only_reporting():
            raise SelectionError(message) from None
        self.say(logging.WARNING, f"Would refuse to start: {message}")

    def say(self, level: int, message: str) -> None:
        """Once, and from one worker of a node."""
        from vllm.distributed.parallel_state import is_local_first_rank

        if message not in self._said and is_local_first_rank():
            self._said.add(message)
            logger.log(level, "%s", message)

    def engine(self, config: Any) -> Engine:
        return describe.engine(config, self.device, self.aiter())

    def _roles_to_check(self, config: Any) -> Iterator[str]:
        """Only where the user has had a say: a check imports backends into the API server."""
        # A model may bring its own backend for vLLM's flag, so the real layer judges that.
        if not self.honoured(config.attention_config.backend) and wishes.for_target(None):
            yield "target"
        engine, named = self.engine(config), self._wishes(config, "draft", None)
        misspelt = any(wish.force is Force.STOP and wish.name not in self.paths() for wish in named)
        if misspelt or (engine.eagle3 and (named or engine.block_size)):
            yield "draft"

    def choose(self, config: Any, query: Query) -> Choice:
        if query.role == "target":  # While the draft loads, the config may describe the draft.
            self._measured = measured.find(config)
        engine, own = self.engine(config), self._request_with_winner(config, query)
        if engine.eagle3 and self.block_sizes_differ:
            is_target = query.role == "target"
            other = describe.expected_query(config, "draft" if is_target else "target")
            partner = self._request_with_winner(config, other)
            # The other model's layer is only our guess, and must not be what stops start-up.
            with suppress(SelectionError):
                if is_target:
                    return plan(engine, own, partner).target
                return plan(engine, partner, own).draft
        return choose(engine, query.role, own)

    def _request_with_winner(self, config: Any, query: Query) -> Request:
        engine = self.engine(config)
        if self._measured is None or not engine.eagle3:
            return self._request(config, query)
        winner = self._measured.nearest(engine.verify_length - 1)
        name = winner.backend if query.role == "target" else winner.draft_backend
        return replace(self._request(config, query, [name] if name else []), measured=name)

    def _request(self, config: Any, query: Query, also: Collection[str] = ()) -> Request:
        named = self._wishes(config, query.role, query.flag)
        candidates = self.candidates(query, [*(wish.name for wish in named), *also])
        return Request(query.layer, tuple(candidates), named, tuple(self.paths()))

    def _wishes(self, config: Any, role: str, flag: Any) -> tuple[Wish, ...]:
        flag = self.honoured(flag)
        if role == "target":
            return wishes.for_target(flag)
        own = getattr(getattr(config, "speculative_config", None), "attention_backend", None)
        return wishes.for_draft(self.honoured(own), inherited=flag)

    def _warn(self, choice: Choice) -> None:
        for warning in choice.warnings:
            self.say(logging.WARNING, warning)


def _only_reporting() -> bool:
    return settings.MODE.value() != "on"
