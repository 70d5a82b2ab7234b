"""The paper's models that vLLM lacks. They can be served with or without AGLA."""


def register() -> None:
    from vllm import ModelRegistry
    from vllm.transformers_utils.chat_templates import registry as templates

    architecture = "InstructBlipForConditionalGeneration"
    ModelRegistry.register_model(architecture, f"{__name__}.instructblip:{architecture}")
    # InstructBLIP was trained on plain instructions, with no chat template.
    template_path = templates.CHAT_TEMPLATES_DIR / "template_basic.jinja"
    templates.register_chat_template_fallback_path("instructblip", template_path)
