"""The benchmark suites. Each reads its published files, builds its prompts and scores answers."""

from agla_vllm.evaluation.suites.base import Suite
from agla_vllm.evaluation.suites.chair import Chair
from agla_vllm.evaluation.suites.llava_bench import LlavaBench
from agla_vllm.evaluation.suites.mme import Mme
from agla_vllm.evaluation.suites.pope import Pope
from agla_vllm.evaluation.suites.rope import Rope

SUITES: dict[str, type[Suite]] = {
    "pope": Pope,
    "mme": Mme,
    "chair": Chair,
    "rope": Rope,
    "llava-bench": LlavaBench,
}
