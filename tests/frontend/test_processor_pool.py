from agla_vllm.multimodal.processor import ViewProcessorPool


def test_each_renderer_has_its_own_transformers_processor(llm):
    renderer = llm.llm_engine.renderer
    pool = ViewProcessorPool(renderer)
    renderers = renderer, pool._create_renderer(), pool._create_renderer()
    processors = [item.mm_processor.info.get_hf_processor() for item in renderers]
    assert len(set(map(id, processors))) == 3
