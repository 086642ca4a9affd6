"""Parses a case name, such as `cross_entropy/1024,2048x777/float16/reduction=sum`."""

import inspect
import itertools
import math
import typing
from collections.abc import Iterable
from typing import Any, Literal

import torch

from fusedloss.perf.cases import AXES, BUILDERS
from fusedloss.perf.harness import variations
from fusedloss.perf.harness.case import Case

DTYPES = "float32", "bfloat16", "float16"


def parse_case_name(name: str) -> list[Case]:
    """Return one case for each combination of the comma-separated sizes and option values in `name`.

    Raise `ValueError` if `name` is malformed.
    """
    if name.count("/") < 2:
        raise ValueError("a case's name is LOSS/SHAPE/DTYPE, then any options, as in cross_entropy/512x1000/float16")
    loss, shape, dtype, *option_texts = name.split("/")
    _check_choice("the loss", loss, BUILDERS)
    _check_choice("the dtype", dtype, DTYPES)
    shapes, options = _parse_shapes(loss, shape), _parse_options(loss, option_texts)
    return [
        Case(BUILDERS[loss], sizes, getattr(torch, dtype), dict(zip(options, values, strict=True)))
        for values in itertools.product(*options.values())
        for sizes in shapes
    ]


def parse_case_names(names: Iterable[str]) -> list[Case]:
    return [case for name in names for case in parse_case_name(name)]


def _check_choice(subject: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{subject} is {value!r}, but must be one of {', '.join(choices)}")


def _parse_shapes(loss: str, text: str) -> list[tuple[int, ...]]:
    """Return the shapes that `text`, such as "256,512x128", denotes for `loss`."""
    axes, sizes = AXES[loss], [part.split(",") for part in text.split("x")]
    has_valid_rank = len(sizes) >= len(axes) - 1 if axes[-1] == "..." else len(sizes) == len(axes)
    if not has_valid_rank or not all(size.isdecimal() and int(size) > 0 for size in itertools.chain(*sizes)):
        raise ValueError(f"the shape is {text!r}, but must be positive sizes of {' x '.join(axes)}")
    return list(itertools.product(*(map(int, choices) for choices in sizes)))


def _parse_options(loss: str, option_texts: list[str]) -> dict[str, list[Any]]:
    """Return the values of each option in `option_texts`, whose items are "key" or "key=value,value,..."."""
    parameters = inspect.signature(BUILDERS[loss]).parameters.values()
    builder_options = [parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    annotations = {parameter.name: parameter.annotation for parameter in builder_options} | variations.COMMON_OPTIONS
    defaults = {parameter.name: parameter.default for parameter in builder_options}
    options = {}
    for option_text in option_texts:
        key, _, values = option_text.partition("=")
        _check_choice("an option", key, annotations)
        if key in options:
            raise ValueError(f"{key} is given twice")
        options[key] = [
            _parse_option_value(key, text, annotations[key], allow_zero=defaults.get(key) == 0)
            for text in values.split(",")
        ]
    if missing_options := [
        option.name for option in builder_options if option.default is option.empty and option.name not in options
    ]:
        raise ValueError(f"{loss} needs the options {', '.join(missing_options)}")
    return options


def _parse_option_value(key: str, text: str, annotation: Any, *, allow_zero: bool) -> Any:
    """Parse `text` as the value of option `key`, whose builder parameter has the type `annotation`."""
    if typing.get_origin(annotation) is Literal:
        _check_choice(key, text, typing.get_args(annotation))
        return text
    annotation = (*typing.get_args(annotation), annotation)[0]  # strips `| None`
    if annotation is bool:
        if text:
            raise ValueError(f"{key} is a flag, and takes no value")
        return True
    if annotation is str:
        return text
    try:
        value = int(text) if text.isdecimal() else annotation(text)
    except ValueError:
        value = math.nan
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        expected = f"{'non-negative' if allow_zero else 'positive'} {'integer' if annotation is int else 'number'}"
        raise ValueError(f"{key} is {text!r}, but must be a {expected}")
    return value
