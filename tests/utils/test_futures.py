from concurrent.futures import Future

from agla_vllm.utils.futures import ChainedFuture


def create_chain():
    steps, events = [Future(), Future()], []

    def add_results():
        try:
            return (yield steps[0]) + (yield steps[1])
        finally:
            events.append("closed")

    return ChainedFuture(add_results()), steps, events


def test_each_step_receives_the_previous_result():
    chain, steps, _ = create_chain()
    steps[0].set_result(1)
    assert not chain.done()
    steps[1].set_result(2)
    assert chain.result(0) == 3


def test_a_failed_step_fails_the_chain_and_closes_the_generator():
    chain, steps, events = create_chain()
    steps[0].set_exception(error := KeyError())
    assert (chain.exception(0), events) == (error, ["closed"])


def test_a_chain_can_be_cancelled_only_while_its_step_waits():
    chain, steps, events = create_chain()
    steps[0].set_running_or_notify_cancel()
    assert not chain.cancel()
    steps[0].set_result(1)
    assert chain.cancel()
    assert (chain.cancelled(), steps[1].cancelled(), events) == (True, True, ["closed"])
