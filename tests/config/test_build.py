"""Resolving and building, on classes that only this file knows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import pytest

from detlight.config.build import build
from detlight.config.classes import Choice, UntrustedClass
from detlight.config.files import Flag
from detlight.config.schema import Schema
from detlight.errors import UserError


class Wheel(ABC):
    context = ("axle",)

    @abstractmethod
    def turn(self): ...


class Spoked(Wheel):
    def __init__(self, axle, spokes: int = 32, width: float = 1.0):
        self.axle, self.spokes, self.width = axle, spokes, width

    def turn(self): ...


class Disc(Wheel):
    defaults_under = {"cart.rear": {"width": 9.0}}  # noqa: RUF012

    def __init__(self, width: float = 3.0, finish=abs):
        self.width = width

    def turn(self): ...


@dataclass
class Paint:
    name: str = "red"
    coats: tuple[int, ...] = (1,)


class Cart:
    keeps_arguments = True

    def __init__(
        self,
        front: Choice[Wheel] = Spoked,
        rear: Choice[Wheel] | None = Spoked,
        paint: Paint | str | None = None,
        load: int = 1,
        speed: Literal["slow", "fast"] = "slow",
    ):
        self.front, self.paint = build(Wheel, front, "cart.front", axle=5), paint


class Wagon(Cart):
    def __init__(self, load: int = 10, roof: bool = False, **kwargs):
        super().__init__(load=load, **kwargs)


def resolve(*layers, **options):
    return Schema(**options).resolve(Cart, layers, "cart")


def test_each_part_gets_its_arguments_and_the_context_that_it_takes():
    cart = build(Cart, {"front.spokes": 8, "paint": {"coats": [1, 2]}}, "cart")
    assert (vars(cart.front), cart.paint) == ({"axle": 5, "spokes": 8, "width": 1.0}, Paint("red", (1, 2)))
    assert vars(build(Cart, {"front": Disc}, "cart").front) == {"width": 3.0}


def test_naming_another_class_drops_the_arguments_unless_its_base_keeps_them():
    assert resolve({"front": {"width": 2}}, {"front": "Disc"})["front"]["width"] == 3
    assert resolve({"front": {"width": 2}}, {"front": "Spoked"})["front"]["width"] == 2
    assert resolve({"front": "Disc"}, {"front.init_args.width": 2})["front"] == {
        "class_path": f"{__name__}.Disc",
        "width": 2,
    }
    wagon = resolve(resolve({"speed": "fast"}), "Wagon")
    assert (wagon["speed"], wagon["load"]) == ("fast", 10)


def test_null_ends_what_earlier_layers_said():
    assert resolve({"rear.spokes": 3}, {"rear": None})["rear"] is None
    assert resolve({"rear.spokes": 3}, {"rear": None}, {"rear.width": 2})["rear"]["spokes"] == 32
    assert resolve({"front": None}) == resolve()


def test_the_keys_type_decides_what_a_word_is():
    assert resolve({"paint": "x.Train"}, {"paint": Flag("Train")})["paint"] == "Train"
    resolved = resolve({"paint": Flag("1e-4"), "front.width": Flag("1e-4"), "rear": Flag("Disc")})
    assert (resolved["paint"], resolved["front"]["width"], resolved["rear"]["width"]) == ("1e-4", 0.0001, 9)


def test_earlier_defaults_hold_only_where_nothing_is_given():
    schema = Schema(earlier={"cart.load": 7, "cart.front.spokes": 7})
    resolved = schema.resolve(Cart, [{"front.spokes": 8}], "cart")
    assert (resolved["load"], resolved["front"]["spokes"]) == (7, 8)
    assert {"cart.load", "cart.front.class_path"} <= schema.defaults.keys()
    assert "cart.front.spokes" not in schema.defaults


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"front": "Disk"}, "cart.front: there is no class 'Disk'. Did you mean 'Disc'"),
        ({"front": "pathlib.Path"}, "not a subclass"),
        ({"front.axle": 1}, "cart.front.axle cannot be set"),
        ({"front.spoke": 1}, "cart.front.spoke: no such key. Did you mean 'spokes'"),
        ({"front": 3}, "expected a class's name"),
        ({"front": Disc()}, "not the object"),
        ({"load": "auto"}, "cart.load: 'auto' does not fit"),
        ({"speed": "fats"}, "Did you mean 'fast'"),
    ],
)
def test_a_mistake_names_its_key(layer, message):
    with pytest.raises(UserError, match=message):
        resolve(layer)


def test_without_trust_nothing_is_imported():
    with pytest.raises(UntrustedClass, match=r"this\.Wheel"):
        resolve({"front": "this.Wheel"}, trusted=False)
