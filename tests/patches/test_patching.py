import pytest

from agla_vllm.patches.patching import PatchTargetError, patch_function


class Owner:
    def method(self, value):
        return value + 1


@pytest.mark.parametrize(("name", "parameter"), [("renamed", "value"), ("method", "other")])
def test_the_error_names_a_patch_target_whose_signature_differs(name, parameter):
    with pytest.raises(PatchTargetError, match=rf"Owner\.{name}\(self, {parameter}\)"):
        patch_function(Owner, name, "self", parameter)(lambda original, *args: None)
    assert Owner().method(1) == 2
