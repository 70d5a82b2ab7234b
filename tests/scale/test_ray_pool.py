"""Tests the pool of matcher actors on Ray."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
from vllm import EngineArgs

from agla_vllm.config import OptionError
from agla_vllm.errors import MatcherError
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.ray_pool import NAMESPACE, RayMatcherPool
from benchmarks.tiny_models import make_test_image
from tests.support.server import wait_until

IMAGES = [make_test_image(seed, (200, 120)) for seed in range(8)]


def get_actor_names():
    return sorted(
        actor["name"]
        for actor in ray.util.list_named_actors(True)
        if actor["namespace"] == NAMESPACE
    )


def assert_relevances_close(actual, expected):
    assert len(actual) == len(expected)
    for relevance, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(relevance.grid, reference.grid, atol=1e-4, rtol=0)
        assert relevance.mask_ratio == pytest.approx(reference.mask_ratio, abs=1e-5)


def assert_both_replicas_serve(pool):
    wait_until(
        lambda: (
            pool.match_images(IMAGES, "w7")
            and sum(map(has_cached_features, get_actor_names())) == 2
        )
    )


def has_cached_features(name):
    actor = ray.get_actor(name, NAMESPACE)
    return ray.get(
        actor.__ray_call__.remote(lambda self: bool(self._batched_matcher._feature_cache))
    )


@pytest.mark.slow
class TestWithCluster:
    @pytest.fixture(scope="class")
    def create_pool(self, ray_address, tiny_siglip):
        def create_pool(batch_stats, name=tiny_siglip):
            return RayMatcherPool(
                ray_address, 2, name, "cpu", 60, lambda *stats: batch_stats.append(stats)
            )

        owner = create_pool([])  # Creates the actors, and keeps them alive.
        yield create_pool
        del owner

    @pytest.fixture(scope="class")
    def local_matcher(self, tiny_siglip):
        return BatchedMatcher(load_matcher(tiny_siglip, "cpu"))

    @pytest.mark.parametrize("use_high_resolution", [False, True])
    def test_relevance_matches_the_local_matcher(
        self, create_pool, local_matcher, use_high_resolution
    ):
        assert_relevances_close(
            create_pool([]).match_images(IMAGES, "w5", None, use_high_resolution),
            local_matcher.match_images(IMAGES, "w5", None, use_high_resolution),
        )

    def test_front_ends_share_replicas_and_their_feature_caches(self, create_pool):
        first_stats, second_stats = [], []
        create_pool(first_stats).match_images(IMAGES, "w1", "salt")
        create_pool(second_stats).match_images(IMAGES[::-1], "w2", "salt")
        assert len(get_actor_names()) == len(first_stats) == 2
        hit_counts = [sum(hits for _, hits in stats) for stats in (first_stats, second_stats)]
        assert hit_counts == [0, len(IMAGES)]

    @pytest.mark.parametrize("kill_method", ["ray.kill", "SIGKILL"])
    def test_killed_actor_fails_no_request(self, create_pool, local_matcher, kill_method):
        pool, expected = create_pool([]), local_matcher.match_images(IMAGES, "w7")
        actor = ray.get_actor(get_actor_names()[0], NAMESPACE)
        pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
        with ThreadPoolExecutor(4) as executor:
            futures = [
                executor.submit(pool.match_images, IMAGES, "w7", str(salt)) for salt in range(16)
            ]
            futures[0].result()
            ray.kill(actor) if kill_method == "ray.kill" else os.kill(pid, 9)
            for future in futures:
                assert_relevances_close(future.result(), expected)
        assert_both_replicas_serve(pool)
        assert_relevances_close(pool.match_images(IMAGES, "w7"), expected)

    def test_probe_replaces_a_broken_replica(self, create_pool):
        pool = create_pool([])
        actor = ray.get_actor(get_actor_names()[1], NAMESPACE)
        ray.get(
            actor.__ray_call__.remote(
                lambda self: setattr(self._batched_matcher.matcher, "encode_pixels", None)
            )
        )
        with pytest.raises(TypeError):
            pool.match_images(IMAGES, "w8", "broken")
        pool.probe().result()
        assert_both_replicas_serve(pool)

    def test_replica_is_recreated_after_its_owner_exits(
        self, ray_address, tiny_siglip, local_matcher
    ):
        # A different batch_timeout_s selects actors that `create_pool` does not own.
        arguments = ray_address, 1, tiny_siglip, "cpu", 61
        code = "from agla_vllm.matching.ray_pool import RayMatcherPool"
        code += f"; pool = RayMatcherPool(*{arguments}, print)"
        command = [sys.executable, "-uc", f"{code}; print('ready'); input()"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            assert b"ready\n" in owner.stdout
            initial_names, pool = get_actor_names(), RayMatcherPool(*arguments, lambda *_: None)
            assert get_actor_names() == initial_names
            owner.kill()
        wait_until(lambda: get_actor_names() != initial_names)
        assert_relevances_close(
            pool.match_images(IMAGES, "w9"), local_matcher.match_images(IMAGES, "w9")
        )

    def test_matcher_load_error_is_reported(self, create_pool, tmp_path):
        with pytest.raises(
            MatcherError, match=r"did not start on Ray.*Cannot load the AGLA matcher"
        ):
            create_pool([], str(tmp_path))


def create_engine_config(model, **agla):
    return EngineArgs(model, additional_config={"agla": agla}).create_engine_config()


def test_unreachable_cluster_is_rejected_before_the_model_loads(tiny_llava):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(MatcherError, match=f"Cannot reach a Ray cluster at {address}"):
            create_engine_config(tiny_llava, matcher_ray=address)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matcher_ray": "auto"}, "HOST:PORT"),
        ({"matcher_ray": "127.0.0.1:1", "matcher_device": "cuda:1"}, "Ray chooses"),
        ({"matcher_ray": "127.0.0.1:1", "matcher": "none"}, "needs a matcher"),
        ({"matcher_replicas": 2}, "needs --agla-matcher-ray"),
    ],
)
def test_incompatible_options_are_rejected(tiny_llava, options, message):
    with pytest.raises(OptionError, match=message):
        create_engine_config(tiny_llava, **options)
