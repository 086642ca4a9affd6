"""Validates parsed JSON against type annotations."""

import functools
import reprlib
import sys
import typing
from typing import Annotated, Any, Literal, NotRequired

Positive = Annotated[float, "positive"]

_TYPE_DESCRIPTIONS = {str: "a string", int: "an integer", float: "a number", list: "a list", dict: "an object"}
_get_field_types = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def check_value(value: Any, annotation: Any, json_path: str) -> None:
    """Raise a `ValueError` that names `json_path` if `value` does not match `annotation`.

    Numbers must be finite and non-negative. Unknown keys and unknown `Literal` values are accepted.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any or (value is None and type(None) in arguments):
        return
    if type(None) in arguments or origin is NotRequired:
        check_value(value, arguments[0], json_path)
    elif annotation == Positive:
        check_value(value, float, json_path)
        _check_condition(value > 0, value, json_path, "positive")
    elif origin is Literal:
        check_value(value, str, json_path)
    elif origin is list:
        check_value(value, list, json_path)
        for index, item in enumerate(value):
            check_value(item, arguments[0], f"{json_path}[{index}]")
    elif origin is dict:
        check_value(value, dict, json_path)
        for key, item in value.items():
            check_value(item, arguments[1], f"{json_path}[{key!r}]")
    elif typing.is_typeddict(annotation):
        check_value(value, dict, json_path)
        for key, field_type in _get_field_types(annotation).items():
            field_path = f"{json_path}.{key}".removeprefix(".")
            if key in value:
                check_value(value[key], field_type, field_path)
            elif key in annotation.__required_keys__:
                raise ValueError(f"{field_path} is missing")
    else:
        is_number = annotation in (int, float)
        _check_condition(
            type(value) is annotation or (is_number and type(value) is int),
            value,
            json_path,
            _TYPE_DESCRIPTIONS[annotation],
        )
        _check_condition(not is_number or 0 <= value <= sys.float_info.max, value, json_path, "finite and non-negative")


def _check_condition(condition: bool, value: Any, json_path: str, expected: str) -> None:
    if not condition:
        raise ValueError(f"{json_path} is {reprlib.repr(value)}, but must be {expected}")
