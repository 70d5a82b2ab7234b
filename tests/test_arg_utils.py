import pytest
from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {}),
        ("--agla", {"agla": {}}),
        ("--agla --agla-opt-in", {"agla": {"opt_in": True}}),
        ("--agla-beta 0.1 --agla --agla_view-size 64", {"agla": {"beta": 0.1, "view_size": 64}}),
        ('--agla --agla-alpha 1 --additional-config {"x":2}', {"x": 2, "agla": {"alpha": 1}}),
        (
            '--additional-config {"agla":{"beta":1}} --agla-alpha 1',
            {"agla": {"alpha": 1, "beta": 1}},
        ),
    ],
)
def test_flags_become_additional_config(parser, command_line, expected):
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(command_line.split()))
    assert args.additional_config == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--agla --agla-beta 1.5", "--agla-beta must be between 0 and 1, got '1.5'"),
        ("--agla-alpha 1", "--agla-alpha needs --agla"),
    ],
)
def test_the_error_names_an_invalid_flag(parser, capsys, command_line, message):
    with pytest.raises(SystemExit):
        parser.parse_args(command_line.split())
    assert message in capsys.readouterr().err


def test_plain_help_lists_the_agla_flags(parser):
    assert "--agla," in parser.format_help()
