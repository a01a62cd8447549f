import pytest

from compro_cli.devices import CPU, Device
from compro_cli.engine.params import EngineConfig, LengthRule, Search
from compro_cli.errors import ComproError
from compro_cli.formats.manifests import Precision


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams is 0; expected an integer from 1 to 32"),
        ({"beams": 33}, "beams is 33"),
        ({"beams": 2.5}, "beams is 2.5"),
        ({"decay": 2}, "decay is 2"),
        ({"length_rule": "x"}, "length_rule is 'x'; expected one of window, paper, off"),
        ({"no_repeat": -1}, "no_repeat is -1"),
    ],
)
def test_search_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        Search(**options)


def test_search_accepts_length_rule_name():
    assert Search(length_rule="paper").length_rule is LengthRule.PAPER


@pytest.mark.parametrize(("name", "expected"), [("auto", None), ("cpu", CPU), ("cuda:2", Device("cuda", 2))])
def test_engine_config_parses_device(name, expected):
    assert EngineConfig.from_options(name).device == expected


def test_engine_config_rejects_int8_on_cuda():
    with pytest.raises(ComproError, match="int8, which runs only on the CPU"):
        EngineConfig.from_options("cuda", "int8")


def test_engine_config_resolves_precision_by_device():
    assert EngineConfig().resolve_precision(CPU) is Precision.FP32
    assert EngineConfig().resolve_precision(Device("cuda")) is Precision.FP16
