from types import SimpleNamespace

import pytest

from vllm_accel.platforms.host import resources

GIB = 1 << 30


@pytest.fixture(autouse=True)
def sixteen_gib_free(monkeypatch):
    memory = SimpleNamespace(available=16 * GIB)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: memory)


@pytest.mark.parametrize(
    ("requested", "one_request", "expected"),
    [(None, 1000, GIB), (None, 3 * GIB, 3 * GIB), (None, 40 * GIB, 8 * GIB), (5000, GIB, 5000)],
)
def test_the_cache_is_modest_unless_it_is_set(requested, one_request, expected):
    assert resources.kv_cache_bytes(requested, one_request) == expected


def test_a_cache_larger_than_the_free_memory_is_refused():
    with pytest.raises(ValueError, match=r"17\.0 GiB.*16\.0 GiB.*--kv-cache-memory-bytes"):
        resources.kv_cache_bytes(17 * GIB, GIB)


def test_the_users_thread_count_stands(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", " 77 ")
    assert resources.thread_count(workers=2) == 77
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    assert resources.thread_count(workers=10_000) == 1


def test_lora_is_refused_at_configuration_time():
    from vllm.platforms import current_platform

    with pytest.raises(ValueError, match="Merge the adapter"):
        current_platform.adjust_config(SimpleNamespace(lora_config=object()))
