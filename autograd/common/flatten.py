"""Flattens records, which are arbitrarily nested named tuples, because PyTorch saves and traces only flat lists."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

OptionalTensor = Tensor | None
type _Unflatten = Callable[[Sequence[OptionalTensor], Sequence[Any]], Any]


class FlattenSpec(NamedTuple):
    """Converts records of one type to (tensors, other values), and back."""

    flatten: Callable[[Any], tuple[tuple[OptionalTensor, ...], tuple[Any, ...]]]
    unflatten: _Unflatten
    unflatten_unchecked: _Unflatten  # skips the constructors; torch.compile cannot trace it
    get_first_tensor: Callable[[Any], Tensor]  # among the fields that cannot be None
    tensor_types: list[Any]
    other_types: list[Any]


def _get_member_types(annotation: Any) -> tuple[Any, ...]:
    """Return the member types of a named tuple or a fixed-length tuple, and `()` for any other `annotation`."""
    if hasattr(annotation, "_fields"):
        return tuple(typing.get_type_hints(annotation).values())
    members = typing.get_args(annotation) if typing.get_origin(annotation) is tuple else ()
    return () if ... in members else members


def make_flatten_spec(record_type: Any) -> FlattenSpec:
    """Return the spec of `record_type`. A field counts as a tensor if it is annotated `Tensor` or `Tensor | None`.

    Each function is compiled from a single expression, since a recursive traversal would slow down small calls.
    """
    classes: dict[str, type] = {}
    paths: dict[str, list[str]] = {"tensors": [], "others": []}
    types: dict[str, list[Any]] = {"tensors": [], "others": []}

    def make_expression(annotation: Any, path: str) -> str:
        """Return the source that rebuilds the part of a record at `path`, and register the leaves of that part."""
        if members := _get_member_types(annotation):
            parts = _format_tuple([make_expression(member, f"{path}[{index}]") for index, member in enumerate(members)])
            if not hasattr(annotation, "_fields"):
                return parts
            name = f"Record{len(classes)}"
            classes[name] = annotation
            return f"build({name}, {parts})"
        group = "tensors" if annotation in (Tensor, OptionalTensor) else "others"
        paths[group].append(path)
        types[group].append(annotation)
        return f"{group}[{len(paths[group]) - 1}]"

    unflatten_source = f"lambda tensors, others: {make_expression(record_type, 'record')}"
    flatten_source = f"lambda record: ({_format_tuple(paths['tensors'])}, {_format_tuple(paths['others'])})"
    required_paths = (path for path, hint in zip(paths["tensors"], types["tensors"], strict=True) if hint is Tensor)
    return FlattenSpec(
        flatten=eval(flatten_source, classes),
        unflatten=eval(unflatten_source, classes | {"build": _construct_record}),
        unflatten_unchecked=eval(unflatten_source, classes | {"build": tuple.__new__}),
        get_first_tensor=eval(f"lambda record: {next(required_paths, None)}", classes),
        tensor_types=types["tensors"],
        other_types=types["others"],
    )


def _construct_record(record_type: type, fields: tuple[Any, ...]) -> Any:
    return record_type(*fields)


def _format_tuple(items: list[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"
