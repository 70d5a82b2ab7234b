"""The request counts that the data-parallel load balancer receives."""

from collections import defaultdict
from queue import SimpleQueue
from types import SimpleNamespace

from vllm.v1.engine.core import EngineCoreProc

from agla_vllm.frontend.sibling_builder import log_and_make_failure_request
from benchmarks.tiny_models import make_test_image
from tests.support.engines import create_llm, get_scheduler, make_params, make_prompt


def get_published_load(scheduler):
    core = SimpleNamespace(scheduler=scheduler, output_queue=SimpleQueue())
    core.publish_dp_lb_stats, core.last_counts = True, None
    EngineCoreProc._maybe_publish_request_counts(core)
    stats = core.output_queue.get()[1].scheduler_stats
    return stats.num_running_reqs + stats.num_waiting_reqs


def test_load_is_two_from_the_sibling_request_on_and_zero_for_a_late_response(
    tiny_llava, tiny_siglip
):
    with create_llm(tiny_llava, tiny_siglip) as llm:
        engine, scheduler, loads = llm.llm_engine, get_scheduler(llm), set()
        params = make_params(4, agla_pairing="eager")
        engine.add_request("a", make_prompt("<image> w1", make_test_image(1)), params)
        assert scheduler.parked_requests
        while scheduler.requests:
            loads.add(get_published_load(scheduler))
            engine.step()
        assert (loads, get_published_load(scheduler)) == ({2}, 0)

        scheduler.finished_req_ids_dict = defaultdict(set)  # As under data parallelism.
        engine.engine_core.add_request(log_and_make_failure_request("ended", ValueError()))
        assert scheduler.finished_req_ids_dict == {0: {"ended"}}


def test_data_parallel_ranks_do_not_idle_while_a_request_is_parked(tiny_llava, tiny_siglip):
    with create_llm(tiny_llava, tiny_siglip) as llm:
        scheduler, params = get_scheduler(llm), make_params(4, agla_pairing="eager")
        llm.llm_engine.add_request("a", make_prompt("<image> w1", make_test_image(1)), params)
        assert not scheduler.has_unfinished_requests()
        scheduler.parallel_config = SimpleNamespace(data_parallel_size=2)
        assert scheduler.has_unfinished_requests()
